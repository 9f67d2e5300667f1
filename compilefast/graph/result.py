"""How to build a function's return value again, around other tensors."""

import io
import pickle
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from compilefast.errors import Unsupported
from compilefast.graph.errands import as_errand
from compilefast.graph.nodes import Spec

_SHARED = (type, types.FunctionType)  # a copy would be no use


class Place(NamedTuple):
    """Where one of the result's tensors lies."""

    owner: int  # among the graph's outputs or, if negative, counted back from the end of weights and inputs
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None = None  # shape, strides, offset


@dataclass(frozen=True)
class Result:
    skeleton: bytes  # pickled, with numbers for what `parts` has. Only this process ever sees it.
    parts: list[Any]  # a Place for each tensor
    specs: list[Spec]  # of the outputs
    strides: list[tuple[int, ...]]  # that eager gave them

    def build(self, outputs: Sequence[Tensor], given: Sequence[Tensor] = ()) -> Any:
        """`outputs` must have `strides`, wherever the result holds views of them."""
        parts = [_take(part, outputs, given) if type(part) is Place else part for part in self.parts]
        return put_together(self.skeleton, parts)

    @property
    def has_views(self) -> bool:
        return any(type(part) is Place and part.view for part in self.parts)


@as_errand
def take_apart(value: Any) -> tuple[bytes, list[Any]]:
    """Its skeleton and its parts, among which each tensor stands once."""
    file = io.BytesIO()
    splitter = _Splitter(file)
    splitter.dump(value)
    return file.getvalue(), splitter.parts


def put_together(skeleton: bytes, parts: list[Any]) -> Any:
    return _Builder(skeleton, parts).load()


def _take(place: Place, outputs: Sequence[Tensor], given: Sequence[Tensor]) -> Tensor:
    owner = outputs[place.owner] if place.owner >= 0 else given[place.owner]
    if place.view is None:
        return owner
    shape, strides, offset = place.view
    return owner.as_strided(shape, strides, owner.storage_offset() + offset)


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.parts: list[Any] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, nn.Module | types.GeneratorType) or getattr(value, "__closure__", None):
            raise Unsupported(f"the result holds a {type(value).__name__}")
        if not isinstance(value, (Tensor, *_SHARED)):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.parts)
            self.parts.append(value)
        return self._numbers[id(value)]


class _Builder(pickle.Unpickler):
    def __init__(self, skeleton: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._parts = parts

    def persistent_load(self, number: int) -> Any:
        return self._parts[number]
