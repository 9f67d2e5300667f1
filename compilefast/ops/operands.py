"""Tensors as kernel arguments.

Kernels move vectors of up to 16 bytes, and take widths and strides as counts of vectors. That proves
alignment to the compiler without specialising on any of them. An absent operand is passed as a flag and
a stand-in pointer that is never read, so it costs no compilation either.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compilefast.ops.toolchain import GluonDescriptor, gl

MAX_TMA_ROWS = 2**30  # TMA coordinates have 32 bits.


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def vector_size(x: Tensor, *widths: int) -> int:
    """Elements in the widest access that divides all of `widths`."""
    return math.gcd(16 // x.element_size(), *widths)


def as_rows(tensor: Tensor | None, vector: int, stand_in: Tensor) -> tuple[Tensor, int]:
    """The tensor as evenly spaced rows of aligned vectors, copied only if need be, and their stride."""
    if tensor is None:
        return stand_in, 0
    width = stride = tensor.shape[-1]
    usable = True
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, width)
        stride = tensor.stride(0)
        usable = tensor.stride(1) == 1 and stride % vector == 0
    if usable and tensor.data_ptr() % (vector * tensor.element_size()) == 0:
        return tensor, stride // vector
    return tensor.clone(memory_format=torch.contiguous_format), width // vector


def as_token_rows(
    tensor: Tensor | None, shape: tuple[int, ...], vector: int
) -> tuple[Tensor | None, int, int]:
    """The tensor, broadcast to `shape`, as [images, tokens, channels], with the strides of the first two.

    So neither one stream's part of a joint sequence nor a chunk of a modulation is copied.
    """
    if tensor is None:
        return None, 0, 0
    steps = (stride for stride, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1)
    if tensor.stride(-1) != 1 or tensor.data_ptr() % 16 or math.gcd(*steps) % vector:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    rows = tensor.expand(shape).reshape(shape[0], -1, shape[-1])
    return rows, rows.stride(0) // vector, rows.stride(1) // vector


def as_dense(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    return stand_in if tensor is None else tensor.contiguous()


def as_aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and starting on a 16-byte boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def aligned_or(stand_in: Tensor, *tensors: Tensor | None) -> list[Tensor]:
    return [stand_in if tensor is None else as_aligned(tensor) for tensor in tensors]


def flags(*conditions: bool) -> list[int]:
    return [int(condition) for condition in conditions]


def as_tma_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Rows that start on 16-byte boundaries and do not overlap, and their stride in elements."""
    vector, width = 16 // tensor.element_size(), tensor.shape[-1]
    rows, stride = as_rows(tensor, vector, tensor)
    return (rows.contiguous(), width) if stride * vector < width else (rows, stride * vector)


def as_tma_operand(tensor: Tensor) -> Tensor:
    """The tensor with dense rows that start on 16-byte boundaries, copied only if need be."""
    *strides, last = tensor.stride()
    steps = [stride * tensor.element_size() for stride in strides]
    if last == 1 and all(steps) and math.gcd(tensor.data_ptr(), *steps) % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def swizzled_blocks(base: Tensor, shape: Sequence[int], strides: Sequence[int], block: list[int]) -> Any:
    """A Gluon kernel's TMA descriptor, for blocks that lie in shared memory as tensor cores read them."""
    layout = _swizzled(block[-1], base.element_size(), len(block))
    return GluonDescriptor(base, list(shape), list(strides), block, layout)


@functools.cache
def _swizzled(width: int, item_bytes: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(min(width * item_bytes, 128), 8 * item_bytes, rank)
