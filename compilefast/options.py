"""The keyword options of `compile`, which the backend takes through `options=`."""

import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from types import FunctionType
from typing import Any

from compilefast.ops import fp8
from compilefast.parallel.degrees import Parallel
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
    trust: tuple[Any, ...] = ()
    step_cache: int = 1
    parallel: Parallel | str | None = None

    def __post_init__(self) -> None:
        _require_choice("engine", self.engine, ENGINES)
        _require_choice("precision", self.precision, PRECISIONS)
        for name in ("cuda_graphs", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.step_cache is None:
            object.__setattr__(self, "step_cache", 1)
        for name in ("max_graphs", "step_cache"):
            if type(getattr(self, name)) is not int or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a whole number, 1 or more, not {getattr(self, name)!r}")
        object.__setattr__(self, "trust", _trusted(self.trust))
        object.__setattr__(self, "disable", _pass_names(self.disable))
        object.__setattr__(self, "inductor_config", _inductor_config(self.inductor_config))
        if self.inductor_config and self.engine != "inductor":
            raise ValueError("inductor_config needs engine='inductor'")
        if self.disable and self.engine != "fused":
            raise ValueError("disable names passes of engine='fused'")
        if self.step_cache > 1 and self.engine != "fused":
            raise ValueError("step_cache needs engine='fused'")
        if not isinstance(self.parallel, Parallel | None) and self.parallel != "auto":
            raise ValueError(f"parallel must be 'auto' or a compilefast.Parallel, not {self.parallel!r}")
        if self.parallel and (self.engine != "fused" or self.step_cache > 1):
            raise ValueError("parallel needs engine='fused', and no step_cache")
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


def _trusted(given: Any) -> tuple[Any, ...]:
    found = []
    for each in [given] if isinstance(given, str) or not isinstance(given, Collection) else given:
        try:
            found.append(pkgutil.resolve_name(each) if isinstance(each, str) else each)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"trust cannot find {each!r}; the valid form is package.module:Name") from error
        if not isinstance(found[-1], type | FunctionType):
            raise TypeError(f"trust takes classes and functions, not {each!r}")
    return tuple(found)


def _inductor_config(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"inductor_config must map Inductor's option names to values, not {given!r}")
    for name in given:
        if name not in inductor_option_names():
            raise ValueError(
                f"unknown Inductor option {name!r}; torch._inductor.list_options() lists the valid choices"
            )
    return dict(given)
