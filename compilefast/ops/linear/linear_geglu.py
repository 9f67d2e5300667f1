"""y = value * activation(gate), of two products that are never written. `bias[2n]` has the value's first.

    linear_geglu  both are halves of linear(x, weight[2n, K], bias), and the activation is GELU
    linear_gated  each has a weight [n, K] of its own

On Hopper a tile multiplies the matching value and gate rows, fetched by TMA from where they lie: to TMA,
two weights are two planes of one tensor. Other cards have `plain_geglu.py` for the first form. What is
left, such as fp32, goes to the library's GEMM and `geglu.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.linear import plain_geglu
from compilefast.ops.linear.geglu import activate, gated, geglu
from compilefast.ops.operands import MAX_TMA_ROWS, as_dense, as_tma_rows, cdiv
from compilefast.ops.primitives import await_inputs, prefetch
from compilefast.ops.toolchain import TensorDescriptor, jit, tl

MAX_TMA_STRIDE = 2**40  # bytes
# What `linear_gated` gains on the library, as a share of its time, where all its tiles and waves are full.
GATED_GAIN = 0.08


class Tiles(NamedTuple):
    rows: int
    columns: int  # Of the output; the product's tile is twice as wide.
    depth: int
    warps: int
    stages: int
    residents: int  # Persistent programs to a multiprocessor.
    band: int = 16  # Row tiles.


def choose_tiles(depth: int) -> Tiles:
    if depth > 2048:
        return Tiles(rows=128, columns=128, depth=64, warps=8, stages=4, residents=1, band=12)
    if depth >= 512:
        return Tiles(rows=128, columns=128, depth=64, warps=8, stages=4, residents=1)
    # A short product is much epilogue. Two programs share a multiprocessor, and each hides the other's.
    return Tiles(rows=128, columns=64, depth=64, warps=8, stages=3, residents=2)


def library_is_faster(rows: int, width: int, depth: int, multiprocessors: int) -> bool:
    """For `linear_gated`. cuBLAS has tiles of many sizes, and so wastes less of its last wave."""
    tiles = choose_tiles(depth)
    programs = tiles.residents * multiprocessors
    waves = cdiv(cdiv(rows, tiles.rows) * cdiv(width, tiles.columns), programs)
    return rows * width < (1 - GATED_GAIN) * waves * programs * tiles.rows * tiles.columns


@jit
def _geglu_tile(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, tile: tl.tensor, row_tiles: tl.tensor,
    has_bias: tl.tensor, gate_is_first: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr, PACKED: tl.constexpr, BAND: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # Tiles go down bands of row tiles, so that those in flight share their operands in L2. Each band reads
    # deep weights from memory again, and a thin last one would wait for them, so there the bands are even.
    band = tl.cdiv(row_tiles, tl.cdiv(row_tiles, BAND)) if DEPTH > 2048 else BAND
    band_tiles = band * ((WIDTH + BLOCK_N - 1) // BLOCK_N)
    band_start = tile // band_tiles * band
    band_height = tl.minimum(row_tiles - band_start, band)
    row = (band_start + tile % band_tiles % band_height) * BLOCK_M
    column = tile % band_tiles // band_height * BLOCK_N

    both = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
    for k in range(0, DEPTH, BLOCK_K):
        both = tl.dot(x.load([row, k]), weight.load([0, column, k]).reshape(2 * BLOCK_N, BLOCK_K).T, both)
    value, gate = both.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
    if not PACKED:
        value, gate = tl.where(gate_is_first != 0, gate, value), tl.where(gate_is_first != 0, value, gate)

    columns = column + tl.arange(0, BLOCK_N)
    biased = (columns < WIDTH) & (has_bias != 0)
    value += tl.load(bias + columns, biased, 0.0).to(tl.float32)[None, :]
    gate += tl.load(bias + WIDTH + columns, biased, 0.0).to(tl.float32)[None, :]
    y.store([row, column], (value * activate(gate, ACTIVATION, False)).to(y.dtype))


@jit
def _linear_geglu_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, row_tiles: tl.int32, has_bias: tl.int32,
    gate_is_first: tl.int32, WIDTH: tl.constexpr, DEPTH: tl.constexpr, ACTIVATION: tl.constexpr,
    PACKED: tl.constexpr, BAND: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0)
    if first == 0:
        prefetch(bias, 2 * WIDTH, has_bias)
    await_inputs(PDL)
    # Flattened, the pipeline fetches the next tile's operands during this tile's epilogue.
    for tile in tl.range(first, row_tiles * tl.cdiv(WIDTH, BLOCK_N), tl.num_programs(0), flatten=True):
        _geglu_tile(
            x, weight, bias, y, tile, row_tiles, has_bias, gate_is_first,
            WIDTH, DEPTH, ACTIVATION, PACKED, BAND, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip


def linear_geglu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _fits(x, bias, weight):
        if dispatch.card(x.device).has_warpgroup_mma:
            value, gate = as_tma_rows(weight)[0].chunk(2)
            return _launch(x, value, gate, bias, "gelu", is_packed=True)
        if plain_geglu.is_taken(x, weight):
            return plain_geglu.launch(x, weight, bias)
    return geglu(F.linear(x, weight, bias))


def linear_gated(
    x: Tensor, value_weight: Tensor, gate_weight: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    card = dispatch.card(x.device)
    if card.has_warpgroup_mma and _fits(x, bias, value_weight, gate_weight):
        width, depth = value_weight.shape
        loses = library_is_faster(x.numel() // depth, width, depth, card.multiprocessors)
        if not loses or dispatch.is_precompiling():
            return _launch(x, value_weight, gate_weight, bias, activation, is_packed=False)
    value_bias, gate_bias = (None, None) if bias is None else bias.chunk(2)
    return gated(F.linear(x, value_weight, value_bias), F.linear(x, gate_weight, gate_bias), activation)


def _within_reach(value: Tensor, gate: Tensor) -> tuple[Tensor, ...]:
    """The weights with one stride between their rows, and one that TMA can take between the two."""
    (value, stride), (gate, gate_stride) = as_tma_rows(value), as_tma_rows(gate)
    if stride == gate_stride and 0 < abs(gate.data_ptr() - value.data_ptr()) < MAX_TMA_STRIDE:
        return value, gate
    return torch.stack([value, gate]).unbind()


def _launch(
    x: Tensor, value: Tensor, gate: Tensor, bias: Tensor | None, activation: str, is_packed: bool
) -> Tensor:
    width, depth = value.shape
    rows = x.numel() // depth
    tiles = choose_tiles(depth)
    y = x.new_empty((*x.shape[:-1], width))
    x, x_stride = as_tma_rows(x)
    value, gate = _within_reach(value, gate)
    distance = (gate.data_ptr() - value.data_ptr()) // x.element_size()
    block = [2, tiles.columns, tiles.depth]
    strides = [abs(distance), value.stride(0), 1]
    weights = TensorDescriptor(gate if distance < 0 else value, [2, width, depth], strides, block)
    row_tiles = cdiv(rows, tiles.rows)
    resident = tiles.residents * dispatch.card(x.device).multiprocessors
    programs = min(row_tiles * cdiv(width, tiles.columns), resident)
    dispatch.launch(
        _linear_geglu_kernel, (programs,), x.device,
        TensorDescriptor(x, [rows, depth], [x_stride, 1], [tiles.rows, tiles.depth]), weights,
        as_dense(bias, y), TensorDescriptor(y, [rows, width], [width, 1], [tiles.rows, tiles.columns]),
        row_tiles, int(bias is not None), int(distance < 0),
        WIDTH=width, DEPTH=depth, ACTIVATION=activation, PACKED=is_packed, BAND=tiles.band,
        BLOCK_M=tiles.rows, BLOCK_N=tiles.columns, BLOCK_K=tiles.depth,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y


def _fits(x: Tensor, bias: Tensor | None, *weights: Tensor) -> bool:
    sizes = weights[0].shape[:1] + x.shape[-1:]
    outputs = len(weights) * sizes[0]
    return (
        dispatch.runs_kernel(x, *((weight, sizes) for weight in weights), (bias, (outputs,)))
        and x.element_size() == 2
        and outputs > 0
        and outputs % 16 == 0  # Rows are moved in whole 16-byte units.
        and sizes[1] % 8 == 0
        and x.numel() // sizes[1] <= MAX_TMA_ROWS
    )
