"""y = x + bias[C] + residual"""

from __future__ import annotations

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import as_dense, as_rows, cdiv, flags, vector_size
from compilefast.ops.primitives import await_inputs, vector_block
from compilefast.ops.toolchain import jit, tl

BLOCK_VECTORS = 256


@jit
def _bias_residual_kernel(
    x: tl.tensor, x_stride: tl.int64, residual: tl.tensor, residual_stride: tl.int64,
    bias: tl.tensor, y: tl.tensor, rows: tl.int64, row_vectors: tl.int32,
    has_bias: tl.int32, has_residual: tl.int32,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, column = vector_block(tl.program_id(0), row_vectors, BLOCK)
    channel = column * VECTOR + tl.arange(0, VECTOR)[None, :]
    inside = row < rows
    await_inputs(PDL)
    total = tl.load(x + row * x_stride * VECTOR + channel, inside).to(tl.float32)
    total += tl.load(bias + channel, has_bias != 0, 0.0)
    total += tl.load(residual + row * residual_stride * VECTOR + channel, inside & (has_residual != 0), 0.0)
    tl.store(y + row * row_vectors * VECTOR + channel, total, inside)


def bias_residual(x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    if not dispatch.runs_kernel(x, (bias, x.shape[-1:]), (residual, x.shape)):
        return bias_residual_reference(x, bias, residual)
    channels = x.shape[-1]
    # Latents and pictures are too small for a vector to matter, and so share one variant.
    vector = vector_size(x, channels) if channels > 4 else 1
    y = x.new_empty(x.shape)
    dispatch.launch(
        _bias_residual_kernel, (cdiv(x.numel(), BLOCK_VECTORS * vector),), x.device,
        *as_rows(x, vector, y), *as_rows(residual, vector, y), as_dense(bias, y), y,
        x.numel() // channels, channels // vector, *flags(bias is not None, residual is not None),
        BLOCK=BLOCK_VECTORS, VECTOR=vector,
    )  # fmt: skip
    return y


def bias_residual_reference(x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    total = x
    for term in (bias, residual):
        if term is not None:
            total = total + term
    return x.clone(memory_format=torch.contiguous_format) if total is x else total.contiguous()
