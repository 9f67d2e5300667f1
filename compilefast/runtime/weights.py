"""A module's tensors, with the two facts that decide what can be reused: where they are, and versions."""

import array
import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.runtime.scales import Scales
from compilefast.torch_internals import version_of

# All that a CUDA graph bakes in. While it holds, a replay reads the weights' present values.
_PLACE: tuple[Any, ...] = (Tensor.data_ptr, operator.attrgetter("nbytes"))
_FORM: tuple[Any, ...] = (Tensor.stride, operator.attrgetter("shape", "dtype"))


def is_plain_tensor(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_quantized
    )


class Weights:
    def __init__(
        self,
        tensors: list[Tensor],
        layers: Sequence[nn.Module] = (),
        scales: Scales | None = None,
        low_rank: Sequence[int] = (),
    ) -> None:
        self.tensors = tensors
        self.layers = layers  # that hold their own, and are holes in a program
        self.scales = scales or Scales()
        self.low_rank = low_rank  # which of `tensors` are an adapter's factors
        self.ranks = "".join(f"{tensors[n].shape}{tensors[n].stride()}" for n in low_rank).encode()
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self._facts = {read: list(map(read, tensors)) for read in (*_PLACE, *_FORM)}
        self.devices = [tensor.device for tensor in tensors]
        self.pointers = self._facts[Tensor.data_ptr]
        self.addresses = array.array("Q", self.pointers).tobytes() + self.ranks
        self._addresses_of: dict[frozenset[int], bytes] = {}
        self._versioned = not any(map(Tensor.is_inference, tensors))

    def addresses_of(self, places: frozenset[int]) -> bytes:
        if places not in self._addresses_of:
            chosen = (pointer for place, pointer in enumerate(self.pointers) if place in places)
            self._addresses_of[places] = array.array("Q", chosen).tobytes()
        return self._addresses_of[places]

    def where_they_are_now(self) -> "Weights":
        return Weights(self.tensors, self.layers, self.scales, self.low_rank)

    @functools.cached_property
    def forms(self) -> tuple[Any, ...]:
        """Equal for weights that one piece of code can read."""
        return *(tuple(self._facts[read]) for read in _FORM), tuple(self.devices)

    @functools.cached_property
    def digest_of_forms(self) -> bytes:
        return hashlib.blake2b(repr(self.forms).encode()).digest()

    def are_in_place(self) -> bool:
        """The part of the guard that a replay cannot go without: no weight was freed."""
        return all(list(map(read, self.tensors)) == self._facts[read] for read in _PLACE)

    def state(self) -> tuple[list[int], list[int] | None]:
        """It changes with any counted write, and any move."""
        return list(map(Tensor.data_ptr, self.tensors)), self.versions()

    def have_their_form(self) -> bool:
        # One at a time: thousands of tuples at once would set off the garbage collector.
        return all(all(map(operator.eq, map(read, self.tensors), self._facts[read])) for read in _FORM)

    def versions(self) -> list[int] | None:
        """None for weights made in inference mode, whose writes nothing counts."""
        return list(map(version_of, self.tensors)) if self._versioned else None
