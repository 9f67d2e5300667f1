from collections.abc import Callable
from dataclasses import dataclass

from tests.conformance.building import Blueprint


@dataclass(frozen=True)
class Case:
    model: Blueprint
    arguments: Callable  # a Draw to (args, kwargs)
    variant: str = ""
    method: str = "__call__"
    prepare: Callable | None = None  # a setting that a user makes on the model
    falls_back: str | None = None  # part of the reason why it cannot be fast

    @property
    def name(self):
        parts = self.model.kind, self.method.replace("__call__", ""), self.variant
        return "-".join(filter(None, parts))
