"""One call's arguments: its tensors, and the containers and values around them."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
DICTS = (dict, OrderedDict)


class Signature(NamedTuple):
    """Equal for two calls that differ only in their tensors' values."""

    positional: int
    arguments: tuple[tuple[str, Hashable], ...]
    switches: tuple[tuple[str, Hashable], ...]


@dataclass(frozen=True)
class Call:
    arguments: Arguments
    tensors: list[Tensor]
    conditioning: list[int]  # which of `tensors` usually stay the same over a denoising loop
    late: list[int]  # and which come from a model that may still be running
    signature: Signature
    timestep: int | None = None  # which one that is, if it is a tensor
    scale: float = 1.0  # for the module's adapters, if it has been taken out of the arguments
    as_given: Signature | None = None  # with that scale

    def on(self, tensors: Sequence[Tensor]) -> "Call":
        """The same call on other tensors, in containers of its own."""
        return replace(self, arguments=self.arguments_around(tensors), tensors=list(tensors))

    def arguments_around(self, tensors: Sequence[Tensor]) -> Arguments:
        return _substitute(self.arguments, iter(tensors))

    def containers(self) -> list[Any]:
        """The lists and dicts that the callee could write to."""
        args, kwargs = self.arguments
        return list(_containers((*args, *kwargs.values())))

    def edit(self, edits: dict[int, Any]) -> None:
        """Give some of `containers` new contents."""
        containers = self.containers()
        for index, contents in edits.items():
            containers[index].clear()
            (containers[index].extend if type(contents) is list else containers[index].update)(contents)


def is_sequence(value: Any) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    return type(value) in (list, tuple) or is_named_tuple


def _substitute(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, Tensor):
        return next(tensors)
    if is_sequence(value):
        return getattr(value, "_make", type(value))([_substitute(item, tensors) for item in value])
    if type(value) in DICTS:
        return type(value)([(key, _substitute(item, tensors)) for key, item in value.items()])
    return value


def _containers(value: Any) -> Iterator[Any]:
    if type(value) in (list, *DICTS):
        yield value
    for item in value.values() if type(value) in DICTS else value if is_sequence(value) else ():
        yield from _containers(item)
