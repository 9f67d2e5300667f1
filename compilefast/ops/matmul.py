"""The tiles and the launcher of `matmul_kernel`, which the linear ops share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.matmul_kernel import matmul_kernel
from compilefast.ops.operands import as_dense, as_rows, cdiv, flags
from compilefast.ops.toolchain import HAS_GLUON, GluonDescriptor, gl, tl

MAX_ROWS = 2**30  # TMA coordinates have 32 bits.
TILE_ROWS = 128
BAND = 64  # row tiles


class Tiles(NamedTuple):
    main: int  # The product's columns, as two powers of two.
    rest: int
    stages: int
    cost: float = 1.0  # The time of one tile on an H100, relative to the other choices.


@dataclass(frozen=True)
class Plan:
    """All that a compilation depends on, but for the 16-bit dtype. The kernel gets it as constants."""

    main: int
    rest: int
    stages: int
    bits: int
    gated: bool
    grouped: bool
    norm_warps: int
    depth: int  # Of a slot.
    tile_columns: int  # Of the output.
    tile_rows: int = TILE_ROWS
    band: int = BAND


def is_available(device: torch.device) -> bool:
    return HAS_GLUON and dispatch.card(device).is_hopper


def fits_16_bits(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> bool:
    """Whether a TMA kernel takes a layer whose outputs come in so many equal parts."""
    outputs = weight.shape[:1]
    return (
        dispatch.runs_kernel(x, (weight, outputs + x.shape[-1:]), (bias, outputs))
        and x.element_size() == 2
        and dispatch.card(x.device).is_hopper
        and weight.shape[0] > 0
        and weight.shape[0] % (8 * parts) == 0  # TMA needs rows of whole 16-byte units.
        and weight.shape[1] % 8 == 0
        and x.numel() // weight.shape[1] <= MAX_ROWS
    )


def launch(
    choices: Sequence[Tiles], x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, *,
    x_vector: Tensor | None, weight_vector: Tensor, y_scales: Tensor | None = None,
    copy: Tensor | None = None, eps: float = 0.0, accumulates: bool = False,
) -> None:  # fmt: skip
    """Write y, in the tiles that finish soonest. A weight of twice y's width makes it GEGLU of the product.

    In 16 bits: y = (x @ weight.T + weight_vector) / deviation(x + x_vector) + bias.
    With GEGLU, `copy` receives x.

    In e4m3: y (+)= (x * x_vector) @ (weight * weight_vector).T + bias, where x has a scale for each row,
    or for each 128 values. GEGLU writes the latter kind, with the scales in `y_scales`.
    """
    width, depth = y.shape[-1], x.shape[-1]
    rows, bits = y.numel() // width, 8 * x.element_size()
    gated, grouped = len(weight) == 2 * width, bits == 8 and x_vector is not None and x_vector.ndim == x.ndim
    multiprocessors = dispatch.card(x.device).multiprocessors
    # Absent operands are never read, but their types must not change.
    floats = x.new_empty(4, dtype=torch.float32)
    halves = y if y.element_size() == 2 else x.new_empty(8, dtype=torch.float16)
    arguments = (
        as_dense(x_vector, halves), weight_vector.contiguous(), as_dense(bias, halves),
        as_dense(y_scales, floats), rows, width, depth // 8, float(eps),
        *flags(x_vector is not None, bias is not None, accumulates, copy is not None),
    )  # fmt: skip

    def plan_of(tiles: Tiles) -> Plan:
        columns = tiles.main // 2 if gated else tiles.main + tiles.rest
        # A product 256 wide needs more registers than a fourth warpgroup would leave.
        norm_warps = 0 if bits == 8 else 2 if tiles.main == 256 else 4
        return Plan(*tiles[:3], bits, gated, grouped, norm_warps, 1024 // bits, columns)

    def count(plan: Plan) -> int:
        return cdiv(rows, TILE_ROWS) * cdiv(width, plan.tile_columns)

    best = min(choices, key=lambda tiles: cdiv(count(plan_of(tiles)), multiprocessors) * tiles.cost)
    for plan in map(plan_of, choices if dispatch.is_precompiling() else [best]):
        programs = _programs(count(plan), rows, multiprocessors, insists=bits == 16 and gated)
        dispatch.launch(
            matmul_kernel, (programs,), x.device, *_descriptors(plan, x, weight, y, copy), *arguments,
            PLAN=Plan(*map(tl.constexpr, vars(plan).values())), num_warps=4,
            maxnreg=128 if plan.norm_warps == 4 else 168,
        )  # fmt: skip


def keeps_rows(rows: int, multiprocessors: int) -> bool:
    """Whether each program can stay on the same rows through a band, with next to no multiprocessor idle."""
    row_tiles = cdiv(rows, TILE_ROWS)
    return (
        row_tiles % min(row_tiles, BAND) == 0
        and _steady_programs(rows, multiprocessors) >= 0.95 * multiprocessors
    )


def _steady_programs(rows: int, multiprocessors: int) -> int:
    return multiprocessors - multiprocessors % min(cdiv(rows, TILE_ROWS), BAND)


def _programs(tiles: int, rows: int, multiprocessors: int, insists: bool) -> int:
    """A program that stays on its rows measures them once. That is worth a wave only if the op `insists`."""
    steady = _steady_programs(rows, multiprocessors)
    is_free = steady * cdiv(tiles, multiprocessors) >= tiles
    return min(
        tiles, steady if is_free or (insists and keeps_rows(rows, multiprocessors)) else multiprocessors
    )


def _descriptors(plan: Plan, x: Tensor, weight: Tensor, y: Tensor, copy: Tensor | None) -> list[Any]:
    if plan.gated:
        weights = [_descriptor(weight, [2, plan.tile_columns, plan.depth])] * 2
        outputs = [
            _descriptor(y, [64, plan.tile_columns]),
            _descriptor(y if copy is None else copy, [64, plan.depth]),
        ]
    else:
        parts = plan.main, plan.rest or plan.main
        weights = [_descriptor(weight, [part, plan.depth]) for part in parts]
        outputs = [_descriptor(y, [64, part]) for part in parts]
    return [_descriptor(x, [64, plan.depth]), *weights, *outputs]


def _descriptor(tensor: Tensor, block: list[int]) -> Any:
    """For TMA, of the tensor as a matrix or, if the block has three dimensions, as its two halves."""
    size, width = tensor.element_size(), tensor.shape[-1]
    base, stride = as_tma_rows(tensor)
    rows = tensor.numel() // width
    shape, strides = [rows, width], [stride, 1]
    if len(block) == 3:
        shape, strides = [2, rows // 2, width], [rows // 2 * stride, stride, 1]
    layout = gl.NVMMASharedLayout(min(block[-1] * size, 128), 8 * size, len(block))
    return GluonDescriptor(base, shape, strides, block, layout)


def as_tma_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Rows that start on 16-byte boundaries and do not overlap, and their stride in elements."""
    vector, width = 16 // tensor.element_size(), tensor.shape[-1]
    rows, stride = as_rows(tensor, vector, tensor)
    return (rows.contiguous(), width) if stride * vector < width else (rows, stride * vector)
