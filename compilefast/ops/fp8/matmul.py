"""The tiles and the launcher of `matmul_kernel`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.fp8.matmul_kernel import matmul_kernel
from compilefast.ops.operands import as_dense, as_tma_rows, cdiv, flags
from compilefast.ops.toolchain import GluonDescriptor, gl, tl


class Tiles(NamedTuple):
    main: int  # The product's columns, as two powers of two.
    rest: int
    stages: int
    cost: float = 1.0  # The time of one tile on an H100, relative to the other choices.


@dataclass(frozen=True)
class Plan:
    """All that a compilation depends on, but for the model's dtype. The kernel gets it as constants."""

    main: int
    rest: int
    stages: int
    gated: bool
    grouped: bool
    can_add: bool  # to what y holds
    tile_columns: int  # Of the output.
    tile_rows: int = 128
    depth: int = 128  # Of a slot.
    band: int = 64  # Of row tiles.


def launch(
    choices: Sequence[Tiles], x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor,
    bias: Tensor | None, y: Tensor, y_scales: Tensor | None, accumulates: bool, dtype: torch.dtype,
    multiprocessors: int,
) -> None:  # fmt: skip
    """Write the product to y, or add it, in the tiles that finish soonest. `y_scales` asks for GEGLU."""
    width, depth = y.shape[-1], x.shape[-1]
    rows, gated = y.numel() // width, y_scales is not None
    unread = x.new_empty(8, dtype=dtype) if y.dtype != dtype else y
    arguments = (
        x_scales.contiguous(), weight_scales.contiguous(), as_dense(bias, unread),
        as_dense(y_scales, weight_scales), rows, width, depth // 8, *flags(bias is not None, accumulates),
    )  # fmt: skip

    def plan_of(tiles: Tiles) -> Plan:
        columns = tiles.main // 2 if gated else tiles.main + tiles.rest
        return Plan(*tiles[:3], gated, x_scales.ndim == x.ndim, y.dtype == dtype, columns)

    def count(plan: Plan) -> int:
        return cdiv(rows, plan.tile_rows) * cdiv(width, plan.tile_columns)

    best = min(choices, key=lambda tiles: cdiv(count(plan_of(tiles)), multiprocessors) * tiles.cost)
    for plan in map(plan_of, choices if dispatch.is_precompiling() else [best]):
        programs = _programs(count(plan), min(cdiv(rows, plan.tile_rows), plan.band), multiprocessors)
        dispatch.launch(
            matmul_kernel, (programs,), x.device, *_descriptors(plan, x, weight, y), *arguments,
            PLAN=Plan(*map(tl.constexpr, vars(plan).values())), num_warps=4, maxnreg=168,
        )  # fmt: skip


def _programs(tiles: int, band_height: int, multiprocessors: int) -> int:
    """Whole columns of a band at a time, which share their weights, if that takes no more waves."""
    whole = multiprocessors - multiprocessors % band_height
    return min(tiles, whole if whole * cdiv(tiles, multiprocessors) >= tiles else multiprocessors)


def _descriptors(plan: Plan, x: Tensor, weight: Tensor, y: Tensor) -> list[Any]:
    if plan.gated:
        weights = [_descriptor(weight, [2, plan.tile_columns, plan.depth])] * 2
        outputs = [_descriptor(y, [64, plan.tile_columns])] * 2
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
