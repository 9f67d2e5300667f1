"""A module's tensors, with the two facts that decide what can be reused: where they are, and versions."""

import hashlib
import operator
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.torch_internals import version_of

_shape_and_dtype = operator.attrgetter("shape", "dtype")
_size_in_bytes = operator.attrgetter("nbytes")


def is_plain_tensor(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_quantized
    )


def describe_memory(tensors: list[Tensor]) -> tuple[list[Any], ...]:
    """All that a CUDA graph bakes in. While it holds, a replay reads these tensors' present values."""
    readers: tuple[Any, ...] = (Tensor.data_ptr, Tensor.stride, _shape_and_dtype)
    return tuple(list(map(read, tensors)) for read in readers)


class Weights:
    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.memory = describe_memory(tensors)
        self.addresses = hashlib.blake2b(repr(self.memory[:2]).encode()).digest()
        self._sizes = list(map(_size_in_bytes, tensors))
        self._versioned = not any(map(Tensor.is_inference, tensors))

    def are_in_place(self) -> bool:
        """The part of the guard that a replay cannot go without: no weight was freed."""
        addresses = list(map(Tensor.data_ptr, self.tensors))
        return addresses == self.memory[0] and list(map(_size_in_bytes, self.tensors)) == self._sizes

    def versions(self) -> list[int] | None:
        """None for weights made in inference mode, whose writes nothing counts."""
        return list(map(version_of, self.tensors)) if self._versioned else None
