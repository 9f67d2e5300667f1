"""The FP8 GEMM in plain Triton, for the cards that `matmul_kernel` is not written for."""

from __future__ import annotations

from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import as_dense, cdiv, flags
from compilefast.ops.plain_gemm import banded_tile
from compilefast.ops.primitives import await_inputs, e4m3_scale, scaled_geglu, to_e4m3
from compilefast.ops.toolchain import jit, tl

GROUP = 128  # The columns of a tile, which share a scale in GEGLU's output.


@jit
def _fp8_linear_kernel(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, y: tl.tensor, y_scales: tl.tensor, rows: tl.int32, width_units: tl.int32,
    depth_units: tl.int32, has_bias: tl.int32, has_residual: tl.int32,
    ROWS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, GROUPED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    width, depth = width_units * 16, depth_units * 16
    column_tiles = tl.cdiv(width, GROUP)
    row_tile, column_tile = banded_tile(tl.cdiv(rows, ROWS), column_tiles)
    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    # A gated tile is twice as wide, with each value beside its gate.
    PAIR: tl.constexpr = 2 if GATED else 1
    index = tl.arange(0, PAIR * GROUP)
    channel = tl.minimum(column_tile * GROUP + index // PAIR, width - 1) + index % PAIR * width
    source = tl.minimum(row, rows - 1)
    await_inputs(PDL)

    product = tl.zeros((ROWS, PAIR * GROUP), tl.float32)
    for start in range(0, depth, 64):
        k = start + tl.arange(0, 64)[None, :]
        inputs = tl.load(x + source[:, None] * depth + k, k < depth, 0.0)
        weights = tl.load(weight + channel.to(tl.int64)[:, None] * depth + k, k < depth, 0.0)
        if GROUPED:
            scale = tl.load(x_scales + source * tl.cdiv(depth, GROUP) + start // GROUP)
            product += tl.dot(inputs, weights.T) * scale[:, None]
        else:
            product = tl.dot(inputs, weights.T, product)
    if not GROUPED:
        product *= tl.load(x_scales + source)[:, None]
    product *= tl.load(weight_scales + channel)[None, :]
    product += tl.load(bias + channel, has_bias != 0, 0.0).to(tl.float32)[None, :]

    column = column_tile * GROUP + tl.arange(0, GROUP)[None, :]
    offsets, inside = row[:, None] * width + column, (row[:, None] < rows) & (column < width)
    if GATED:
        value, gate = (product * 0.5**0.5).reshape(ROWS, GROUP, 2).split()
        tile = scaled_geglu(value, gate)
        y_scale = e4m3_scale(tl.max(tl.abs(tile), 1))
        tl.store(y_scales + row * column_tiles + column_tile, y_scale, row < rows)
        tl.store(y + offsets, to_e4m3(tile * (1.0 / y_scale)[:, None]), inside)
    else:
        tl.store(
            y + offsets, product + tl.load(residual + offsets, inside & (has_residual != 0), 0.0), inside
        )


def launch(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None,
    y: Tensor, y_scales: Tensor | None, accumulates: bool,
) -> None:  # fmt: skip
    width, depth = y.shape[-1], x.shape[-1]
    rows = y.numel() // width
    tile_rows = 128 if y_scales is None else 64
    unread = y if y_scales is None else y_scales
    dispatch.launch(
        _fp8_linear_kernel, (cdiv(rows, tile_rows) * cdiv(width, GROUP),), x.device,
        *(tensor.contiguous() for tensor in (x, x_scales, weight, weight_scales)),
        as_dense(bias, unread), y if accumulates else unread, y, unread, rows, width // 16, depth // 16,
        *flags(bias is not None, accumulates),
        ROWS=tile_rows, GROUP=GROUP, GATED=y_scales is not None, GROUPED=x_scales.ndim == x.ndim,
        num_warps=8, num_stages=4,
    )  # fmt: skip
