"""A figure with the limit that it is held to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

Source = TypeVar("Source")


@dataclass(frozen=True)
class Target(Generic[Source]):
    name: str
    measure: Callable[[Source], float | None]
    limit: float
    spec: str  # for str.format
    at_least: bool = False

    @property
    def goal(self) -> str:
        return f"{'at least' if self.at_least else 'at most'} {self.spec.format(self.limit)}"

    def is_met(self, source: Source) -> bool | None:
        """None where it was not measured."""
        if (value := self.measure(source)) is None:
            return None
        return value >= self.limit if self.at_least else value <= self.limit

    def cell(self, source: Source) -> str:
        if (value := self.measure(source)) is None:
            return "not measured"
        if self.is_met(source):
            return self.spec.format(value)
        rounds_to_limit = self.spec.format(value) == self.spec.format(self.limit)
        return f"{self.spec.format(value)} ({'just missed' if rounds_to_limit else 'missed'})"
