"""y = h[..., :n] * gelu(h[..., n:])"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import as_rows, cdiv, vector_size
from compilefast.ops.primitives import await_inputs, gelu, vector_block
from compilefast.ops.toolchain import jit, tl

BLOCK_VECTORS = 256


@jit
def _geglu_kernel(
    h: tl.tensor, h_stride: tl.int64, y: tl.tensor, rows: tl.int64, row_vectors: tl.int32,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, column = vector_block(tl.program_id(0), row_vectors, BLOCK)
    channel = column * VECTOR + tl.arange(0, VECTOR)[None, :]
    inside = row < rows
    source = h + row * h_stride * VECTOR + channel
    await_inputs(PDL)
    value = tl.load(source, inside).to(tl.float32)
    gate = tl.load(source + row_vectors * VECTOR, inside).to(tl.float32)
    product = value * gelu(gate, y.dtype.element_ty == tl.float32)
    tl.store(y + row * row_vectors * VECTOR + channel, product, inside)


def geglu(h: Tensor) -> Tensor:
    if not dispatch.runs_kernel(h) or h.shape[-1] % 2:
        return geglu_reference(h)
    width = h.shape[-1] // 2
    vector = vector_size(h, width)
    y = h.new_empty((*h.shape[:-1], width))
    dispatch.launch(
        _geglu_kernel, (cdiv(y.numel(), BLOCK_VECTORS * vector),), h.device,
        *as_rows(h, vector, y), y, y.numel() // width, width // vector,
        BLOCK=BLOCK_VECTORS, VECTOR=vector,
    )  # fmt: skip
    return y


def geglu_reference(h: Tensor) -> Tensor:
    value, gate = h.chunk(2, -1)
    return (value * F.gelu(gate)).contiguous()
