"""The keyword options of `compile`, which the backend takes through `options=`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from compilefast.ops import fp8
from compilefast.passes import PASS_NAMES
from compilefast.torch_internals import inductor_option_names

ENGINES = ("fused", "inductor")
PRECISIONS = ("native", "fp8")


@dataclass(frozen=True)
class Options:
    engine: str = "fused"
    cuda_graphs: bool = True
    precision: str = "native"
    disable: tuple[str, ...] = ()
    max_graphs: int = 16
    strict: bool = False
    inductor_config: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _require_choice("engine", self.engine, ENGINES)
        _require_choice("precision", self.precision, PRECISIONS)
        for name in ("cuda_graphs", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if type(self.max_graphs) is not int or self.max_graphs < 1:
            raise ValueError(f"max_graphs must be a whole number, 1 or more, not {self.max_graphs!r}")
        object.__setattr__(self, "disable", _pass_names(self.disable))
        object.__setattr__(self, "inductor_config", _inductor_config(self.inductor_config))
        if self.inductor_config and self.engine != "inductor":
            raise ValueError("inductor_config needs engine='inductor'")
        if self.disable and self.engine != "fused":
            raise ValueError("disable names passes of engine='fused'")
        if self.precision == "fp8":
            if self.engine != "fused":
                raise ValueError("precision='fp8' needs engine='fused'")
            if reason := fp8.why_unfit():
                raise ValueError(f"{fp8.REQUIREMENT}, but {reason}")


def parse_options(keywords: Mapping[str, Any]) -> Options:
    for name in keywords:
        _require_choice("option", name, [option.name for option in fields(Options)], TypeError)
    return Options(**keywords)


def _require_choice(kind: str, value: Any, choices: Collection[str], error: type = ValueError) -> None:
    if value not in choices:
        raise error(f"unknown {kind} {value!r}; valid choices: {', '.join(choices)}")


def _pass_names(given: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) or not isinstance(given, Collection) else list(given)
    for name in names:
        _require_choice("pass", name, PASS_NAMES)
    return tuple(name for name in PASS_NAMES if name in names)


def _inductor_config(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"inductor_config must map Inductor's option names to values, not {given!r}")
    for name in given:
        if name not in inductor_option_names():
            raise ValueError(
                f"unknown Inductor option {name!r}; torch._inductor.list_options() lists the valid choices"
            )
    return dict(given)
