"""y = softmax(scale * q k^T) v for one head too wide for a flash kernel, as the VAE's: all [B, L, D].

Two GEMMs. The first writes each tile's odds in 16 bits, relative to the tile's own peak score, which is
rounded up to a whole power of two. The second brings the tiles of a row to one peak as it reads them,
and that multiplication is exact. Scores exist only in fp32.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.attention.self_attention import self_attention_reference
from compilefast.ops.operands import as_tma_operand, cdiv
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import TensorDescriptor, jit, tl

MIN_WIDTH = 264  # The libraries have flash kernels up to 256.


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


ODDS_TILES = Tiles(rows=128, columns=128, depth=64, warps=8, stages=3)
MIX_TILES = Tiles(rows=128, columns=256, depth=64, warps=8, stages=4)


@jit
def _attention_odds_kernel(
    q: tl.tensor, k: tl.tensor, odds: tl.tensor, peaks: tl.tensor, sums: tl.tensor,
    queries: tl.int32, keys: tl.int32, scale_log2: tl.float32, WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`peaks` and `sums` are [images, key tiles, queries], with the queries padded to whole tiles."""
    await_inputs(PDL)
    tile, image, row_tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(queries, BLOCK_M)
    row, key_tile = tile % row_tiles * BLOCK_M, tile // row_tiles
    key = key_tile * BLOCK_N
    scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for channel in range(0, WIDTH, BLOCK_K):
        left = q.load([image, row, channel]).reshape(BLOCK_M, BLOCK_K)
        scores = tl.dot(left, k.load([image, key, channel]).reshape(BLOCK_N, BLOCK_K).T, scores)
    # Scaled before the mask, so that no multiply-add takes a rounded peak from an unrounded score.
    scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < keys - key, scores * scale_log2, -float("inf"))
    peak = tl.ceil(tl.max(scores, 1))
    block = tl.exp2(scores - peak[:, None]).to(odds.dtype)
    odds.store([image, row, key], block.reshape(1, BLOCK_M, BLOCK_N))
    entry = ((image * tl.cdiv(keys, BLOCK_N) + key_tile) * row_tiles * BLOCK_M + row) + tl.arange(0, BLOCK_M)
    tl.store(peaks + entry, peak)
    # The sum is of the rounded odds, so that their rounding cancels where one key dominates.
    tl.store(sums + entry, tl.sum(block.to(tl.float32), 1))


@jit
def _attention_mix_kernel(
    odds: tl.tensor, peaks: tl.tensor, sums: tl.tensor, v: tl.tensor, y: tl.tensor,
    padded_rows: tl.int32, keys: tl.int32, WIDTH: tl.constexpr, KEY_TILE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    column_tiles: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    row, column = tl.program_id(0) // column_tiles * BLOCK_M, tl.program_id(0) % column_tiles * BLOCK_N
    image, key_tiles = tl.program_id(1), tl.cdiv(keys, KEY_TILE)
    stride = padded_rows // BLOCK_M * BLOCK_M  # The same number, now known to be aligned.
    entry = image * key_tiles * stride + row + tl.arange(0, BLOCK_M)
    await_inputs(PDL)

    peak, total = tl.full((BLOCK_M,), -float("inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for first in range(0, key_tiles, 32):
        tile = first + tl.arange(0, 32)[:, None]
        tile_peaks = tl.load(peaks + tile * stride + entry[None, :], tile < key_tiles, -float("inf"))
        tile_sums = tl.load(sums + tile * stride + entry[None, :], tile < key_tiles, 0.0)
        higher = tl.maximum(peak, tl.max(tile_peaks, 0))
        total = total * tl.exp2(peak - higher) + tl.sum(tile_sums * tl.exp2(tile_peaks - higher[None, :]), 0)
        peak = higher

    tl.assume(keys > 0)  # With a path around the loop, ptxas makes each product wait for the last.
    mixed = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for key in range(0, keys, BLOCK_K):
        factor = tl.exp2(tl.load(peaks + key // KEY_TILE * stride + entry) - peak).to(v.dtype)
        block = odds.load([image, row, key]).reshape(BLOCK_M, BLOCK_K) * factor[:, None]
        mixed = tl.dot(block, v.load([image, key, column]).reshape(BLOCK_K, BLOCK_N), mixed)
    y.store([image, row, column], (mixed * (1.0 / total)[:, None]).to(y.dtype).reshape(1, BLOCK_M, BLOCK_N))


def wide_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    if not _fits(q, k, v):
        return self_attention_reference(q, k, v, 1, scale)
    batch, tokens, width = q.shape
    q, k, v = map(as_tma_operand, (q, k, v))
    y = q.new_empty(q.shape)
    # The odds are held for as many queries as give each multiprocessor one tile of the second GEMM.
    tile = MIX_TILES
    held = max(dispatch.card(q.device).multiprocessors // cdiv(width, tile.columns), 1) * tile.rows
    images = max(held // tokens, 1)
    rows = cdiv(tokens, cdiv(tokens, held) * tile.rows) * tile.rows
    for first in range(0, batch, images):
        for row in range(0, tokens, rows):
            some = slice(first, first + images)
            _launch(q[some, row : row + rows], k[some], v[some], y[some, row : row + rows], scale)
    return y


def _fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        dispatch.runs_kernel(q, (k, q.shape), (v, q.shape))
        and q.ndim == 3
        and q.element_size() == 2
        and q.shape[2] % 8 == 0
        and dispatch.card(q.device).has_warpgroup_mma
    )


def _blocks(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor(x, list(x.shape), list(x.stride()), [1, rows, columns])


def _launch(q: Tensor, k: Tensor, v: Tensor, y: Tensor, scale: float) -> None:
    (images, queries, width), keys = q.shape, k.shape[1]
    first, second = ODDS_TILES, MIX_TILES
    row_tiles, key_tiles = cdiv(queries, first.rows), cdiv(keys, first.columns)
    odds = q.new_empty((images, queries, cdiv(keys, 64) * 64))[..., :keys]
    peaks, sums = q.new_empty((2, images, key_tiles, row_tiles * first.rows), dtype=torch.float32)
    dispatch.launch(
        _attention_odds_kernel, (row_tiles * key_tiles, images), q.device,
        _blocks(q, first.rows, first.depth), _blocks(k, first.columns, first.depth),
        _blocks(odds, first.rows, first.columns), peaks, sums, queries, keys, scale * math.log2(math.e),
        WIDTH=width, BLOCK_M=first.rows, BLOCK_N=first.columns, BLOCK_K=first.depth,
        num_warps=first.warps, num_stages=first.stages,
    )  # fmt: skip
    dispatch.launch(
        _attention_mix_kernel, (cdiv(queries, second.rows) * cdiv(width, second.columns), images), q.device,
        _blocks(odds, second.rows, second.depth), peaks, sums, _blocks(v, second.depth, second.columns),
        _blocks(y, second.rows, second.columns), row_tiles * first.rows, keys,
        WIDTH=width, KEY_TILE=first.columns, BLOCK_M=second.rows, BLOCK_N=second.columns,
        BLOCK_K=second.depth, num_warps=second.warps, num_stages=second.stages,
    )  # fmt: skip
