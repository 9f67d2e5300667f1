"""`linear_geglu` on Hopper, by the Gluon kernel that gates one tile while it multiplies the next."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, trials
from compilefast.ops.linear.geglu import geglu_reference
from compilefast.ops.linear.overlapped_geglu_kernel import overlapped_linear_geglu_kernel
from compilefast.ops.operands import aligned_or, as_tma_rows, cdiv, swizzled_blocks
from compilefast.ops.prefetch import Upcoming, request_for

ROWS, STEP, CHUNK = 128, 64, 32
BAND = 16  # row tiles
MIN_DEPTH = 4 * STEP  # A step for each chunk of a tile.


class Tile(NamedTuple):
    main: int  # columns of the output
    rest: int
    stages: int
    step_time: float  # in microseconds, on an H100 whose multiprocessors are all busy

    @property
    def columns(self) -> int:
        return self.main + self.rest


# The second is bound by L2, but the UNets' widths are 80 times a power of two, so it fills short launches.
TILES = (Tile(128, 0, 4, 0.62), Tile(64, 16, 5, 0.49))


def choose_tile(rows: int, width: int, multiprocessors: int) -> Tile:
    def time(tile: Tile) -> float:
        return cdiv(cdiv(rows, ROWS) * cdiv(width, tile.columns), multiprocessors) * tile.step_time

    return min(TILES, key=time)


def is_taken(x: Tensor) -> bool:
    return x.shape[-1] >= MIN_DEPTH and trials.admits(dispatch.GluonKernel.GEGLU, x.device, trial, x.dtype)


def launch(x: Tensor, weight: Tensor, bias: Tensor | None, upcoming: Upcoming | None) -> Tensor:
    multiprocessors = dispatch.card(x.device).multiprocessors
    chosen = choose_tile(x.numel() // x.shape[-1], len(weight) // 2, multiprocessors)
    for tile in TILES if dispatch.is_precompiling() else (chosen,):  # Another size may take any.
        y = _launch(x, weight, bias, upcoming, tile, multiprocessors)
    return y


def trial(device: torch.device, dtype: torch.dtype) -> Iterator[trials.Outcome]:
    """Several tiles to a program, enough steps to go round the slots, and edges that fill no tile."""
    x, weight, bias = trials.random_operands((200, 328), (2 * 168, 328), (2 * 168,))
    operands = x.to(dtype), (weight / 18).to(dtype), bias.to(dtype)
    expected = geglu_reference(F.linear(*(operand.double() for operand in operands)))
    x, weight, bias = (operand.to(device) for operand in operands)
    for tile in TILES:
        yield trials.Outcome(_launch(x, weight, bias, None, tile, trials.MULTIPROCESSORS), expected)


def _launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    upcoming: Upcoming | None,
    tile: Tile,
    multiprocessors: int,
) -> Tensor:
    width, depth = len(weight) // 2, x.shape[-1]
    rows = x.numel() // depth
    y = x.new_empty((*x.shape[:-1], width))
    (x, x_stride), (weight, stride) = as_tma_rows(x), as_tma_rows(weight)

    def part(columns: int) -> tuple[object, object]:
        return (
            swizzled_blocks(weight, [2, width, depth], [width * stride, stride, 1], [2, columns, STEP]),
            swizzled_blocks(y, [rows, width], [width, 1], [ROWS // 2, min(columns, CHUNK)]),
        )

    row_tiles = cdiv(rows, ROWS)
    programs = min(row_tiles * cdiv(width, tile.columns), multiprocessors)
    dispatch.launch(
        overlapped_linear_geglu_kernel, (programs,), x.device,
        swizzled_blocks(x, [rows, depth], [x_stride, 1], [ROWS // 2, STEP]),
        *part(tile.main), *(part(tile.rest) if tile.rest else (None, None)),
        *aligned_or(y, bias), int(bias is not None), row_tiles, cdiv(row_tiles, cdiv(row_tiles, BAND)),
        width, cdiv(depth, STEP), *request_for(upcoming),
        COLUMNS=tile.columns, STAGES=tile.stages, num_warps=4, maxnreg=168,
    )  # fmt: skip
    return y
