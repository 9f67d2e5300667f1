"""total = x + pre_bias[C] + residual;  y = layer_norm(total) over the last dimension.

A row is held in registers as equal pieces whose size is a power of two: 320, 640 and 1280 are five
pieces each. So no lane idles, and a row stays within one warp, which needs no shared memory.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, fp8
from compilefast.ops.fp8.quantize import quantize_rows_reference
from compilefast.ops.linear.bias_residual import bias_residual_reference
from compilefast.ops.operands import as_dense, as_rows, cdiv, flags, next_power_of_2, vector_size
from compilefast.ops.primitives import await_inputs, e4m3_scale, prefetch, to_e4m3
from compilefast.ops.toolchain import jit, tl

MAX_WIDTH = 16384
MAX_PIECES = 8
WARPS = 4


class Tiles(NamedTuple):
    rows: int
    piece: int
    warps: int


@functools.cache
def choose_tiles(width: int, vector: int) -> Tiles:
    """One vector of each piece to a thread, in the largest piece of at most a warp that divides the row."""
    piece = max(min(width & -width, 32 * vector), next_power_of_2(cdiv(width, MAX_PIECES)))
    warps = min(max(WARPS, piece // (32 * vector)), 16)
    return Tiles(max(warps * 32 * vector // piece, 1), piece, warps)


@jit
def _layer_norm_kernel(
    x: tl.tensor, x_stride: tl.int64, residual: tl.tensor, residual_stride: tl.int64,
    pre_bias: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, total: tl.tensor,
    y_scales: tl.tensor,
    rows: tl.int64, eps: tl.float32,
    has_residual: tl.int32, has_pre_bias: tl.int32, has_weight: tl.int32, has_bias: tl.int32,
    has_total: tl.int32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, PIECE: tl.constexpr, PIECES: tl.constexpr,
    THREAD_ROWS: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # Parameters are loaded for as many rows as the threads span, so that they arrive in the tile's layout.
    column = tl.broadcast_to(tl.arange(0, PIECE)[None, :], (THREAD_ROWS, PIECE))
    x += row * x_stride * VECTOR
    residual += row * residual_stride * VECTOR
    if tl.program_id(0) == 0:
        prefetch(pre_bias, WIDTH, has_pre_bias)
        prefetch(weight, WIDTH, has_weight)
        prefetch(bias, WIDTH, has_bias)
    await_inputs(PDL)

    # All loads come before the first store, which none of them could be moved across.
    values = ()  # type: tuple[tl.tensor, ...]
    gains = ()  # type: tuple[tl.tensor, ...]
    offsets = ()  # type: tuple[tl.tensor, ...]
    for piece in tl.static_range(PIECES):
        channel = piece * PIECE + column
        inside = (row < rows) & (channel < WIDTH)
        value = tl.load(x + channel, inside, 0.0).to(tl.float32)
        value += tl.load(pre_bias + channel, (channel < WIDTH) & (has_pre_bias != 0), 0.0)
        value += tl.load(residual + channel, inside & (has_residual != 0), 0.0)
        values += (value,)
        gains += (tl.load(weight + channel, (channel < WIDTH) & (has_weight != 0), 1.0),)
        offsets += (tl.load(bias + channel, (channel < WIDTH) & (has_bias != 0), 0.0),)

    sums = tl.zeros((ROWS, PIECE), tl.float32)
    for piece in tl.static_range(PIECES):
        channel = piece * PIECE + column
        inside = (row < rows) & (channel < WIDTH)
        tl.store(total + row * WIDTH + channel, values[piece], inside & (has_total != 0))
        sums += values[piece]
    mean = tl.sum(sums, 1, keep_dims=True) / WIDTH

    squares = tl.zeros((ROWS, PIECE), tl.float32)
    for piece in tl.static_range(PIECES):
        deviation = tl.where(piece * PIECE + column < WIDTH, values[piece] - mean, 0.0)
        squares += deviation * deviation
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)

    normals = ()  # type: tuple[tl.tensor, ...]
    for piece in tl.static_range(PIECES):
        normals += ((values[piece] - mean) * scale * gains[piece] + offsets[piece],)
    if y.dtype.element_ty == tl.float8e4nv:
        normals = _quantized(normals, y_scales + row, row < rows, column, WIDTH, PIECES)
    for piece in tl.static_range(PIECES):
        channel = piece * PIECE + column
        tl.store(y + row * WIDTH + channel, normals[piece], (row < rows) & (channel < WIDTH))


@jit
def _quantized(
    pieces: tl.tuple, scales: tl.tensor, inside: tl.tensor, column: tl.tensor,
    WIDTH: tl.constexpr, PIECES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The pieces in e4m3. It stores their rows' scales."""
    PIECE: tl.constexpr = column.shape[1]
    peaks = tl.zeros(pieces[0].shape, tl.float32)
    for piece in tl.static_range(PIECES):
        peaks = tl.maximum(peaks, tl.where(column + piece * PIECE < WIDTH, tl.abs(pieces[piece]), 0.0))
    scale = e4m3_scale(tl.max(peaks, 1, keep_dims=True))
    tl.store(scales + 0 * column, scale, inside & (column == 0))  # in the tile's layout
    inverse = 1.0 / scale
    values = ()  # type: tuple[tl.tensor, ...]
    for piece in tl.static_range(PIECES):
        values += (to_e4m3(pieces[piece] * inverse),)
    return values


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, pre_bias: Tensor | None = None
) -> Tensor:
    if not _fits(x, weight, bias, pre_bias, None):
        return layer_norm_reference(x, weight, bias, eps, pre_bias)
    return _launch(x, weight, bias, eps, pre_bias, None, None)


def skip_layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    pre_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (y, total)."""
    if not _fits(x, weight, bias, pre_bias, residual):
        total = bias_residual_reference(x, pre_bias, residual)
        return layer_norm_reference(total, weight, bias, eps), total
    total = x.new_empty(x.shape)
    return _launch(x, weight, bias, eps, pre_bias, residual, total), total


def fp8_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, pre_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`quantize_rows` of `layer_norm`."""
    if not (_fits(x, weight, bias, pre_bias, None) and fp8.runs_kernel(x)):
        return quantize_rows_reference(layer_norm_reference(x, weight, bias, eps, pre_bias))
    scales = x.new_empty(x.shape[:-1], dtype=torch.float32)
    return _launch(x, weight, bias, eps, pre_bias, None, None, scales), scales


def layer_norm_reference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, pre_bias: Tensor | None = None
) -> Tensor:
    total = x if pre_bias is None else x + pre_bias
    return F.layer_norm(total, total.shape[-1:], weight, bias, eps).contiguous()


def _fits(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, pre_bias: Tensor | None, residual: Tensor | None
) -> bool:
    row = x.shape[-1:]
    operands = (weight, row), (bias, row), (pre_bias, row), (residual, x.shape)
    return dispatch.runs_kernel(x, *operands) and row[0] <= MAX_WIDTH


def _launch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    pre_bias: Tensor | None,
    residual: Tensor | None,
    total: Tensor | None,
    scales: Tensor | None = None,
) -> Tensor:
    width = x.shape[-1]
    rows = x.numel() // width
    vector = vector_size(x, width)
    tiles = choose_tiles(width, vector)
    y = x.new_empty(x.shape, dtype=x.dtype if scales is None else fp8.E4M3)
    unread = y if scales is None else x.new_empty(1)
    dispatch.launch(
        _layer_norm_kernel, (cdiv(rows, tiles.rows),), x.device,
        *as_rows(x, vector, unread), *as_rows(residual, vector, unread),
        *(as_dense(parameter, unread) for parameter in (pre_bias, weight, bias)), y, as_dense(total, unread),
        as_dense(scales, y),
        rows, float(eps),
        *flags(*(operand is not None for operand in (residual, pre_bias, weight, bias, total))),
        WIDTH=width, ROWS=tiles.rows, PIECE=tiles.piece, PIECES=cdiv(width, tiles.piece), VECTOR=vector,
        THREAD_ROWS=tiles.rows if tiles.piece < 32 * tiles.warps * vector else 1, num_warps=tiles.warps,
    )  # fmt: skip
    return y
