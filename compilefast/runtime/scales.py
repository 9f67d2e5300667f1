"""Numbers that a module multiplies by, such as a LoRA's scale. A program reads them from a tensor."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

NUMBERS = frozenset((int, float, np.float32, np.float64))


class Scale(NamedTuple):
    """Where such a number lies."""

    table: Any  # a dict or a list
    key: Any
    follows_call: bool = False  # whether a call's own scale multiplies it
    is_switch: bool = False  # whether the module skips some work if it is zero


class Scales:
    """Nothing else watches their tables, so that a new number does not look like a new module."""

    def __init__(self, places: Sequence[Scale] = (), inner_tables: Sequence[tuple[Any, Any]] = ()) -> None:
        """`inner_tables` are the other entries of those tables, each as a table and a key."""
        self.places = places
        self.follow_call = any(place.follows_call for place in places)
        entries = [*(place[:2] for place in places), *inner_tables]
        self._tables, self._keys = [table for table, _ in entries], [key for _, key in entries]
        self._lengths = list(map(len, self._tables))
        self._inner = [table[key] for table, key in inner_tables]
        self._switches = [place.is_switch for place in places] if any(p.is_switch for p in places) else []
        self._zeros = self._zeros_of([table[key] for table, key, *_ in places])

    def read(self, call_scale: float = 1.0) -> list[Any] | None:
        """None if more has changed than the numbers."""
        if not self.places:
            return []
        try:
            entries: list[Any] = list(map(operator.getitem, self._tables, self._keys))
        except LookupError:
            return None
        values, inner = entries[: len(self.places)], entries[len(self.places) :]
        if not (
            list(map(len, self._tables)) == self._lengths
            and all(map(operator.is_, inner, self._inner))
            and all(map(is_number, dict(zip(map(type, values), values, strict=True)).values()))
            and self._zeros_of(values) == self._zeros
        ):
            return None
        if call_scale == 1:
            return values
        return [v * call_scale if p.follows_call else v for v, p in zip(values, self.places, strict=True)]

    def _zeros_of(self, values: list[Any]) -> list[bool]:
        return [value == 0 for value in itertools.compress(values, self._switches)]


def is_number(value: Any) -> bool:
    return value.__class__ in NUMBERS  # not `type`: a dial passes for a float


def rounded(number: float) -> str:
    """diffusers undoes a call's LoRA scale by dividing, which leaves noise in the last digits."""
    return f"{number:.12e}"


def filled_with(values: Sequence[float], device: torch.device) -> Tensor:
    """Without a copy from the host, which a CUDA graph could not hold."""
    tensor, start = torch.empty(len(values), dtype=torch.float32, device=device), 0
    for value, run in itertools.groupby(values):
        tensor[start : (start := start + len(list(run)))] = float(value)
    return tensor
