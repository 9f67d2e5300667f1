"""Values as keys: two are equal only if any code would do the same with them."""

import array
import enum
import numbers
import pathlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

ARRAYS = (np.ndarray, array.array, bytearray)
# They cannot change, and each prints differently from all others: 1 from 1.0 and True, 0.0 from -0.0.
_PRINTABLE = (
    *(type(None), type(...), numbers.Number, str, bytes, range, enum.Enum, pathlib.PurePath),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, np.dtype),
)


def key_of(value: Any) -> Hashable | None:
    """None for what has no value of its own, as a container or an object."""
    if isinstance(value, (np.generic, *ARRAYS)):  # NumPy prints fewer digits than it has
        items = np.asarray(value)
        return None if items.dtype.hasobject else (items.dtype.str, items.shape, items.tobytes())
    if isinstance(value, _PRINTABLE):
        return type(value).__name__, repr(value)
    return None


class Held:
    """An object as a key, by its address. It is kept, so that no other can take that."""

    __slots__ = ("objects",)

    def __init__(self, *objects: Any) -> None:
        self.objects = objects

    def __hash__(self) -> int:
        return len(self.objects)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and list(map(id, self.objects)) == list(map(id, other.objects))
