from dataclasses import dataclass, field

from tests.conformance.building import Blueprint


@dataclass(frozen=True)
class Case:
    pipeline: Blueprint
    denoisers: tuple[str, ...]
    size: tuple[int, int] | None = (16, 24)  # None where the model fixes it
    settings: dict = field(default_factory=dict)  # what a user would have to tell `warmup` as well
    pictures: tuple[str, ...] = ()  # the arguments that take one
    variant: str = ""
    falls_back: str | None = None  # part of the reason why its denoisers cannot be fast

    @property
    def name(self):
        return "-".join(filter(None, (self.pipeline.kind, self.variant)))
