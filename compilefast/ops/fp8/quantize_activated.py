"""quantize_rows(cat(head, activation(x) * factor)), where only x must be there.

That is what a block's closing layers read: attention's result, GELU, SwiGLU, or the first beside one of the
others. A row stays in registers, as pieces whose size is a power of two, until its peak is known.
"""

from __future__ import annotations

import torch
from torch import Tensor

from compilefast.ops import dispatch, fp8
from compilefast.ops.fp8.quantize import quantize_rows, quantize_rows_reference
from compilefast.ops.linear.geglu import ACTIVATIONS, activate
from compilefast.ops.operands import as_token_rows, cdiv, next_power_of_2
from compilefast.ops.primitives import await_inputs, e4m3_scale, to_e4m3
from compilefast.ops.toolchain import jit, tl

MAX_WIDTH = 32768
WARP_VALUES = 1536  # at most, but for the widest rows
VECTOR = 8


@jit
def _quantize_activated_kernel(
    x: tl.tensor, x_images: tl.int64, x_tokens: tl.int64,
    factor: tl.tensor, factor_images: tl.int64, factor_tokens: tl.int64,
    head: tl.tensor, head_images: tl.int64, head_tokens: tl.int64,
    values: tl.tensor, scales: tl.tensor, tokens: tl.int32,
    ACTIVATION: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr, PIECE: tl.constexpr,
    VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    image, token = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)
    column = tl.arange(0, PIECE)
    await_inputs(PDL)

    heads = ()  # type: tuple[tl.tensor, ...]
    tails = ()  # type: tuple[tl.tensor, ...]
    peaks = tl.zeros((PIECE,), tl.float32)
    for start in tl.static_range(0, HEAD, PIECE):
        source = head + (image * head_images + token * head_tokens) * VECTOR + start + column
        piece = tl.load(source, start + column < HEAD, 0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(piece))
        heads += (piece,)
    for start in tl.static_range(0, WIDTH, PIECE):
        source = x + (image * x_images + token * x_tokens) * VECTOR + start + column
        piece = tl.load(source, start + column < WIDTH, 0.0).to(tl.float32)
        if ACTIVATION is not None:
            piece = activate(piece, ACTIVATION, False)
        if factor is not None:
            source = factor + (image * factor_images + token * factor_tokens) * VECTOR + start + column
            piece *= tl.load(source, start + column < WIDTH, 0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(piece))
        tails += (piece,)

    scale = e4m3_scale(tl.max(peaks, 0))
    inverse = 1.0 / scale
    tl.store(scales + row, scale)
    values += row.to(tl.int64) * (HEAD + WIDTH) + column
    for start in tl.static_range(0, HEAD, PIECE):
        tl.store(values + start, to_e4m3(heads[start // PIECE] * inverse), start + column < HEAD)
    for start in tl.static_range(0, WIDTH, PIECE):
        tl.store(values + HEAD + start, to_e4m3(tails[start // PIECE] * inverse), start + column < WIDTH)


def quantize_activated(
    x: Tensor, activation: str | None = None, factor: Tensor | None = None, head: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (values, scales). `activation` is one of `ACTIVATIONS`."""
    rows, width, head_width = x.shape[:-1], x.shape[-1], 0 if head is None else head.shape[-1]
    operands = (factor, x.shape), (head, (*rows, head_width))
    if not (fp8.runs_kernel(x) and dispatch.runs_kernel(x, *operands) and rows):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return quantize_rows_reference(_activated(wide, activation, factor, head))
    if head_width % fp8.ALIGNMENT or head_width + width > MAX_WIDTH:
        return quantize_rows(_activated(x, activation, factor, head))
    values = x.new_empty((*rows, head_width + width), dtype=fp8.E4M3)
    scales = x.new_empty(rows, dtype=torch.float32)
    warps = min(max(next_power_of_2(cdiv(head_width + width, WARP_VALUES)), 2), 16)
    dispatch.launch(
        _quantize_activated_kernel, (scales.numel(),), x.device,
        *as_token_rows(x, x.shape, VECTOR), *as_token_rows(factor, x.shape, VECTOR),
        *as_token_rows(head, (*rows, head_width), VECTOR), values, scales, scales.numel() // len(x),
        ACTIVATION=activation, HEAD=head_width, WIDTH=width, PIECE=warps * 32 * VECTOR, VECTOR=VECTOR,
        num_warps=warps,
    )  # fmt: skip
    return values, scales


def _activated(x: Tensor, activation: str | None, factor: Tensor | None, head: Tensor | None) -> Tensor:
    y = x if activation is None else ACTIVATIONS[activation](x)
    y = y if factor is None else y * factor
    return y if head is None else torch.cat([head, y], -1)
