"""The warps of `matmul_kernel` that stand in for a LayerNorm: they sum the rows of x as its blocks go by.

One pass is enough: a mean so large that the variance cancels in fp32 has left nothing of it in x's 16 bits.
"""

from __future__ import annotations

from compilefast.ops.matmul_epilogue import accumulator_layout
from compilefast.ops.matmul_loops import arrive, await_slot, release_slot, tile_origin, x_slot
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import INTERPRETED, gl, gluon_jit, hopper, tl


@gluon_jit
def _prefetch(vector: tl.tensor, size: tl.tensor, WARPS: tl.constexpr) -> None:
    """Start moving up to 2048 values to L1."""
    if not INTERPRETED:
        index = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [WARPS], [0])) * 16, size - 1)
        gl.inline_asm_elementwise(
            "prefetch.global.L1 [$1]; mov.u32 $0, 0;", "=r,l", [(vector + index).to(gl.int64)], gl.int32,
            is_pure=False, pack=1,
        )  # fmt: skip


@gluon_jit
def _sum_in_threads(block: tl.tensor) -> tl.tensor:
    return gl.sum(block.reshape([64, 8, 8]), 2)


@gluon_jit
def _inverse_deviations(
    ring: tl.tuple, first: tl.tensor, row: tl.tensor, copies: tl.tensor, sizes: tl.tuple, norm: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each warpgroup's rows of x + pre_bias. It also `copies` those of x."""
    depth = sizes[2]
    pre_bias, has_pre_bias, eps, copy, _ = norm
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [PLAN.norm_warps, 1], [1, 0])
    k = gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
    zeros = _sum_in_threads(gl.zeros([64, 64], gl.float32, LAYOUT))
    moments = (zeros, zeros), (zeros, zeros)
    shift = gl.load(pre_bias + k, (k < depth) & (has_pre_bias != 0), 0.0)
    for step in range(gl.cdiv(depth, 64)):
        channel = step * 64 + k
        next_shift = gl.load(pre_bias + channel + 64, (channel + 64 < depth) & (has_pre_bias != 0), 0.0)
        await_slot(ring, first + step, PLAN)
        if PLAN.gated:  # noqa: SIM102 (known at compile time, unlike the next)
            if copies:
                for group in gl.static_range(2):
                    block = x_slot(ring, first + step, group, PLAN)
                    hopper.tma.async_copy_shared_to_global(copy, [row + group * 64, step * 64], block)
        for group in gl.static_range(2):
            values = (x_slot(ring, first + step, group, PLAN).load(LAYOUT) + shift).to(gl.float32)
            summed = (
                moments[group][0] + _sum_in_threads(values),
                moments[group][1] + _sum_in_threads(values * values),
            )
            moments = (summed, moments[1]) if group == 0 else (moments[0], summed)
        if PLAN.gated:
            hopper.tma.store_wait(0)
        release_slot(ring, first + step, True, PLAN)
        shift = next_shift
    share = 1.0 / depth.to(gl.float32)
    scales = ()  # type: tuple[tl.tensor, ...]
    for group in gl.static_range(2):
        mean = gl.sum(moments[group][0], 1) * share
        scales += (gl.rsqrt(gl.maximum(gl.sum(moments[group][1], 1) * share - mean * mean, 0.0) + eps),)
    return scales


@gluon_jit
def measure_rows(
    ring: tl.tuple, grid: tl.tuple, sizes: tl.tuple, norm: tl.tuple, handover: tl.tuple,
    PLAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Hand each tile's row scales to its warpgroups. For the same rows again, the last ones stay."""
    pre_bias, has_pre_bias, _, _, has_copy = norm
    buffers, given, taken = handover
    steps = gl.cdiv(sizes[2], 64)
    done, last_row = 0, -1
    await_inputs(PDL)
    if has_pre_bias != 0:
        _prefetch(pre_bias, sizes[2], PLAN.norm_warps)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, column = tile_origin(tile, grid, PLAN)
        if row != last_row:
            scales = _inverse_deviations(
                ring, done * steps, row, (has_copy != 0) & (column == 0), sizes, norm, PLAN
            )
            for group in gl.static_range(2):
                hopper.mbarrier.wait(taken.index(group), (done & 1) ^ 1)
                buffers.index(group).store(scales[group])
        else:
            for step in range(steps):
                await_slot(ring, done * steps + step, PLAN)
                release_slot(ring, done * steps + step, True, PLAN)
        for group in gl.static_range(2):
            hopper.mbarrier.wait(taken.index(group), (done & 1) ^ 1)
            arrive(given.index(group), True)
        done, last_row = done + 1, row


@gluon_jit
def take_scales(handover: tl.tuple, done: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    buffers, given, taken = handover
    hopper.mbarrier.wait(given.index(GROUP), done & 1)
    scale = buffers.index(GROUP).load(gl.SliceLayout(1, accumulator_layout(16)))
    arrive(taken.index(GROUP), True)
    return scale
