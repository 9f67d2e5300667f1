"""What a warpgroup of `matmul_kernel` does with a tile's product: scales, bias, then a sum or GEGLU."""

from __future__ import annotations

from typing import Any

from compilefast.ops.primitives import e4m3_scale, scaled_geglu, to_e4m3
from compilefast.ops.toolchain import (
    constexpr_function,
    gl,
    gluon_jit,
    hopper,
    sync_warps,
    tl,
    tma_store,
)


@constexpr_function
def accumulator_layout(columns: int, bits: int = 16) -> Any:
    """Layouts that differ only in these arguments put each value in the same thread."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon_jit
def row_range(row: tl.tensor) -> tl.tensor:
    return row + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(16)))


@gluon_jit
def rescale(tile: tl.tensor, scale: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (
        tile * gl.convert_layout(scale, gl.SliceLayout(1, accumulator_layout(tile.shape[1], BITS)))[:, None]
    )


@gluon_jit
def load_columns(
    vectors: tl.tuple, column: tl.tensor, width: tl.tensor, SIZE: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weight's scales and the bias, spread thin: in the tile's layout they would fill the registers."""
    weight_scales, bias, has_bias = vectors
    index = gl.arange(0, SIZE, gl.BlockedLayout([1], [32], [4], [0]))
    HALF: tl.constexpr = SIZE // 2 if PLAN.gated else SIZE
    inside = column + index % HALF < width
    index = column + index % HALF + index // HALF * width
    weights = gl.load(weight_scales + index, inside, 0.0)
    return weights, gl.load(bias + index, inside & (has_bias != 0), 0.0)


@gluon_jit
def _affine(product: tl.tensor, scale: tl.tensor, columns: tl.tuple) -> tl.tensor:
    LAYOUT: tl.constexpr = accumulator_layout(product.shape[1])
    tile = gl.convert_layout(product, LAYOUT)
    weights = gl.convert_layout(columns[0], gl.SliceLayout(0, LAYOUT))[None, :]
    tile *= weights
    bias = gl.convert_layout(columns[1].to(gl.float32), gl.SliceLayout(0, LAYOUT))
    return rescale(tile, scale, 16) + bias[None, :]


@gluon_jit
def _store(y: tl.tensor, row: tl.tensor, column: tl.tensor, staged: tl.tensor, tile: tl.tensor) -> None:
    staged.store(tile)
    hopper.fence_async_shared()
    sync_warps()
    tma_store(y, [row, column], staged)


@gluon_jit
def finish_linear(
    product: tl.tensor, scale: tl.tensor, columns: tl.tuple, y: tl.tensor, accumulates: tl.tensor,
    staged: tl.tensor, row: tl.tensor, column: tl.tensor,
) -> None:  # fmt: skip
    tile = _affine(product, scale, columns)
    if y.dtype == gl.float8e4nv:
        _store(y, row, column, staged, to_e4m3(tile))
    else:
        if accumulates != 0:
            tile += staged.load(accumulator_layout(product.shape[1])).to(gl.float32)
        _store(y, row, column, staged, tile.to(y.dtype))


@gluon_jit
def finish_gated(
    product: tl.tensor, scale: tl.tensor, columns: tl.tuple, outputs: tl.tuple, staged: tl.tensor,
    row: tl.tensor, column: tl.tensor, sizes: tl.tuple, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    y, _, y_scales, _ = outputs
    rows, width, _ = sizes
    COLUMNS: tl.constexpr = PLAN.tile_columns
    both = _affine(product, scale * 0.5**0.5, (columns[0], columns[1].to(gl.float32) * 0.5**0.5))
    value, gate = gl.split(both.reshape([64, 2, COLUMNS]).permute([0, 2, 1]))
    tile = gl.convert_layout(scaled_geglu(value, gate), accumulator_layout(COLUMNS))
    peak = gl.convert_layout(gl.max(gl.abs(tile), 1), gl.SliceLayout(1, accumulator_layout(16)))
    y_scale, index = e4m3_scale(peak), row_range(row)
    group = index.to(gl.int64) * gl.cdiv(width, COLUMNS) + column // COLUMNS
    gl.store(y_scales + group, y_scale, index < rows)
    values = to_e4m3(rescale(tile, 1.0 / y_scale, 16))
    hopper.tma.store_wait(0)
    sync_warps()
    _store(y, row, column, staged, values)
