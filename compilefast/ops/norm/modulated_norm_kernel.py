"""The one kernel behind `modulated_norm.py`. A row stays in registers from its first load to its last store.

An absent operand is None, and so costs no instruction. A model has a handful of such forms, at any size.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import as_aligned, as_token_rows, cdiv, next_power_of_2
from compilefast.ops.primitives import await_inputs, e4m3_scale, sigmoid2, to_e4m3
from compilefast.ops.toolchain import jit, tl

MAX_WIDTH = 16384
WARP_VALUES = 1024  # four vectors to a thread, which are in flight together
MIN_WARPS = 2


class Residual(NamedTuple):
    """gate * rms_norm(branch): what is added to the stream. Only the branch must be there."""

    branch: Any = None
    gate: Any = None
    gate_table: Any = None  # A table has one value a channel, and is added to the operand before it.
    tanh: bool = False  # of the gate
    branch_eps: float | None = None  # None for no norm
    branch_weight: Any = None


class Norm(NamedTuple):
    """(norm(x) * weight + bias) * (scale_offset + scale) + shift."""

    centred: bool = False  # LayerNorm is, RMSNorm is not
    eps: float = 0.0
    weight: Any = None
    bias: Any = None
    scale: Any = None
    scale_table: Any = None
    scale_offset: float = 0.0
    shift: Any = None
    shift_table: Any = None


@jit
def _tokens(
    rows: tl.tensor, image_stride: tl.tensor, token_stride: tl.tensor, table: tl.tensor, tile: tl.tuple,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    image, token, channel, inside = tile
    start = (image * image_stride + token * token_stride) * VECTOR
    values = tl.load(rows + start + channel, inside, 0.0).to(tl.float32)
    if table is not None:
        values += _channels(table, tile)
    return values


@jit
def _channels(vector: tl.tensor, tile: tl.tuple) -> tl.tensor:
    return tl.load(vector + tile[2], tile[3], 0.0).to(tl.float32)


@jit
def _over_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)


@jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Gates lie near 0, where the logistic form cancels and the series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1.0 - 2.0 * sigmoid2(x * 2.8853900817779268))


@jit
def _residual_layer_norm_kernel(
    x: tl.tensor, x_images: tl.int64, x_tokens: tl.int64,
    branch: tl.tensor, branch_images: tl.int64, branch_tokens: tl.int64,
    gate: tl.tensor, gate_images: tl.int64, gate_tokens: tl.int64,
    scale: tl.tensor, scale_images: tl.int64, scale_tokens: tl.int64,
    shift: tl.tensor, shift_images: tl.int64, shift_tokens: tl.int64,
    gate_table: tl.tensor, scale_table: tl.tensor, shift_table: tl.tensor,
    branch_weight: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    total: tl.tensor, y: tl.tensor, y_scales: tl.tensor,
    rows: tl.int32, tokens: tl.int32, row_vectors: tl.int64,
    branch_eps: tl.float32, eps: tl.float32, scale_offset: tl.float32,
    TANH: tl.constexpr, NORMS_BRANCH: tl.constexpr, CENTRED: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    # Rows beyond the end repeat the last one, and store the same values.
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], rows - 1)
    channel = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
    inside = channel < WIDTH
    tile = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64), channel, inside
    # Told no more than this, the compiler gives e4m3 the layout of the other operands.
    written = row.to(tl.int64) * row_vectors * VECTOR + channel
    await_inputs(PDL)

    values = _tokens(x, x_images, x_tokens, None, tile, VECTOR)
    if branch is not None:
        update = _tokens(branch, branch_images, branch_tokens, None, tile, VECTOR)
        if NORMS_BRANCH:
            update = _over_rms(update, branch_eps, WIDTH)
        if branch_weight is not None:
            update *= _channels(branch_weight, tile)
        if gate is not None:
            gates = _tokens(gate, gate_images, gate_tokens, gate_table, tile, VECTOR)
            if TANH:
                gates = _tanh(gates)
            update *= gates
        values += update
        tl.store(total + written, values, inside)

    if y is not None:
        if CENTRED:
            values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
        values = _over_rms(values, eps, WIDTH)
        if weight is not None:
            values *= _channels(weight, tile)
        if bias is not None:
            values += _channels(bias, tile)
        if scale is not None:
            values *= scale_offset + _tokens(scale, scale_images, scale_tokens, scale_table, tile, VECTOR)
        if shift is not None:
            values += _tokens(shift, shift_images, shift_tokens, shift_table, tile, VECTOR)
        if y_scales is not None:
            unit = e4m3_scale(tl.max(tl.abs(values), 1, keep_dims=True))
            tl.store(y_scales + row, unit)
            values = to_e4m3(values * (1.0 / unit))
        tl.store(y + written, values, inside)


def launch(
    x: Tensor, residual: Residual, norm: Norm, total: Tensor | None, y: Tensor | None, y_scales: Tensor | None
) -> None:
    width = x.shape[-1]
    rows, vector, block = x.numel() // width, math.gcd(8, width), next_power_of_2(width)
    warps = max(block // WARP_VALUES, MIN_WARPS)
    tile_rows = max(warps * WARP_VALUES // block, 1)
    by_token = (x, residual.branch, residual.gate, norm.scale, norm.shift)
    tables = (residual.gate_table, norm.scale_table, norm.shift_table)
    by_channel = (*tables, residual.branch_weight, norm.weight, norm.bias)
    dispatch.launch(
        _residual_layer_norm_kernel, (cdiv(rows, tile_rows),), x.device,
        *(each for operand in by_token for each in as_token_rows(operand, x.shape, vector)),
        *(None if operand is None else as_aligned(operand) for operand in by_channel), total, y, y_scales,
        rows, rows // len(x), width // vector,
        float(residual.branch_eps or 0), float(norm.eps), float(norm.scale_offset),
        TANH=residual.tanh, NORMS_BRANCH=residual.branch_eps is not None, CENTRED=norm.centred,
        WIDTH=width, ROWS=tile_rows, BLOCK=block, VECTOR=vector, num_warps=warps,
    )  # fmt: skip


def fits(x: Tensor, residual: Residual, norm: Norm) -> bool:
    """The operands may differ in dtype, and be the same for all images or all tokens."""
    if (
        not dispatch.runs_kernel(x)
        or x.ndim < 2
        or x.shape[-1] > MAX_WIDTH
        or x.numel() // x.shape[-1] > 2**30
    ):
        return False
    by_token = (residual.branch, residual.gate, norm.scale, norm.shift)
    tables = (residual.gate_table, norm.scale_table, norm.shift_table)
    by_channel = (*tables, residual.branch_weight, norm.weight, norm.bias)
    return all(
        dispatch.runs_kernel(operand) and operand.device == x.device and spreads_over(operand.shape, shape)
        for operands, shape in ((by_token, x.shape), (by_channel, x.shape[-1:]))
        for operand in operands
        if operand is not None
    )


def spreads_over(small: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether the first shape has every channel of the second, and broadcasts to it."""
    pairs = zip(reversed(small), reversed(full), strict=False)
    return len(small) <= len(full) and small[-1:] == full[-1:] and all(n in (1, size) for n, size in pairs)
