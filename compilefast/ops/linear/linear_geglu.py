"""y = geglu(linear(x, weight[2n, K], bias[2n])), without writing the 2n-wide product.

On Hopper a tile multiplies the matching value and gate rows of the weight, fetched by TMA from where
they lie. Other cards have `plain_geglu.py`. What is left, such as fp32, is a library GEMM and `geglu`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.linear import plain_geglu
from compilefast.ops.linear.geglu import geglu
from compilefast.ops.operands import MAX_TMA_ROWS, as_dense, as_tma_rows, cdiv
from compilefast.ops.primitives import await_inputs, gelu, prefetch
from compilefast.ops.toolchain import TensorDescriptor, jit, tl


class Tiles(NamedTuple):
    rows: int
    columns: int  # Of the output; the product's tile is twice as wide.
    depth: int
    warps: int
    stages: int
    residents: int  # Persistent programs to a multiprocessor.


def choose_tiles(depth: int) -> Tiles:
    if depth >= 512:
        return Tiles(rows=128, columns=128, depth=64, warps=8, stages=4, residents=1)
    # A short product is much epilogue. Two programs share a multiprocessor, and each hides the other's.
    return Tiles(rows=128, columns=64, depth=64, warps=8, stages=3, residents=2)


@jit
def _geglu_tile(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, tile: tl.tensor, row_tiles: tl.tensor,
    has_bias: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # Tiles go down bands of 16 row tiles, so that those in flight share their operands in L2.
    band_tiles: tl.constexpr = 16 * ((WIDTH + BLOCK_N - 1) // BLOCK_N)
    band_start = tile // band_tiles * 16
    band_height = tl.minimum(row_tiles - band_start, 16)
    row = (band_start + tile % band_tiles % band_height) * BLOCK_M
    column = tile % band_tiles // band_height * BLOCK_N

    both = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
    for k in range(0, DEPTH, BLOCK_K):
        both = tl.dot(x.load([row, k]), weight.load([0, column, k]).reshape(2 * BLOCK_N, BLOCK_K).T, both)
    value, gate = both.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()

    columns = column + tl.arange(0, BLOCK_N)
    biased = (columns < WIDTH) & (has_bias != 0)
    value += tl.load(bias + columns, biased, 0.0).to(tl.float32)[None, :]
    gate += tl.load(bias + WIDTH + columns, biased, 0.0).to(tl.float32)[None, :]
    y.store([row, column], (value * gelu(gate, False)).to(y.dtype))


@jit
def _linear_geglu_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, row_tiles: tl.int32, has_bias: tl.int32,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0)
    if first == 0:
        prefetch(bias, 2 * WIDTH, has_bias)
    await_inputs(PDL)
    # Flattened, the pipeline fetches the next tile's operands during this tile's epilogue.
    for tile in tl.range(first, row_tiles * tl.cdiv(WIDTH, BLOCK_N), tl.num_programs(0), flatten=True):
        _geglu_tile(x, weight, bias, y, tile, row_tiles, has_bias, WIDTH, DEPTH, BLOCK_M, BLOCK_N, BLOCK_K)


def linear_geglu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _fits(x, weight, bias):
        if dispatch.card(x.device).has_warpgroup_mma:
            return _launch(x, weight, bias)
        if plain_geglu.is_taken(x, weight):
            return plain_geglu.launch(x, weight, bias)
    return geglu(F.linear(x, weight, bias))


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    width, depth = weight.shape[0] // 2, weight.shape[1]
    rows = x.numel() // depth
    tiles = choose_tiles(depth)
    y = x.new_empty((*x.shape[:-1], width))
    x, x_stride = as_tma_rows(x)
    weight, stride = as_tma_rows(weight)
    block = [2, tiles.columns, tiles.depth]
    weights = TensorDescriptor(weight, [2, width, depth], [width * stride, stride, 1], block)
    row_tiles = cdiv(rows, tiles.rows)
    resident = tiles.residents * dispatch.card(x.device).multiprocessors
    programs = min(row_tiles * cdiv(width, tiles.columns), resident)
    dispatch.launch(
        _linear_geglu_kernel, (programs,), x.device,
        TensorDescriptor(x, [rows, depth], [x_stride, 1], [tiles.rows, tiles.depth]), weights,
        as_dense(bias, y), TensorDescriptor(y, [rows, width], [width, 1], [tiles.rows, tiles.columns]),
        row_tiles, int(bias is not None),
        WIDTH=width, DEPTH=depth, BLOCK_M=tiles.rows, BLOCK_N=tiles.columns, BLOCK_K=tiles.depth,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    outputs = weight.shape[:1]
    return (
        dispatch.runs_kernel(x, (weight, outputs + x.shape[-1:]), (bias, outputs))
        and x.element_size() == 2
        and weight.shape[0] > 0
        and weight.shape[0] % 16 == 0  # Rows are moved in whole 16-byte units.
        and weight.shape[1] % 8 == 0
        and x.numel() // weight.shape[1] <= MAX_TMA_ROWS
    )
