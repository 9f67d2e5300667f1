"""The FP8 GEMM for Hopper, in Gluon: one warp fetches operands by TMA, and two warpgroups multiply them.

The operands pass through a ring of slots in shared memory. A slot's `full` barrier says that its bytes
have landed, and its `empty` barrier that they have been read.

Gluon has no structures, so arguments travel in tuples, which `matmul_kernel` spells out.
"""

from __future__ import annotations

from compilefast.ops.attention.warpgroups import new_barriers, new_ring
from compilefast.ops.fp8.matmul_epilogue import finish_gated, finish_linear, load_columns, row_range
from compilefast.ops.fp8.matmul_loops import multiply, multiply_groups, tile_origin
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import (
    constexpr_function,
    gl,
    gluon_jit,
    hopper,
    sync_warps,
    tl,
    tma_load,
)


@gluon_jit
def _fetch(
    sources: tl.tuple, ring: tl.tuple, grid: tl.tuple, depth: tl.tensor, PLAN: tl.constexpr, PDL: tl.constexpr
) -> None:
    x, weight, weight_rest = sources
    x_slots, weight_slots, rest_slots, full, empty = ring
    tiles = grid[0] * grid[1]
    count = 0
    row, column = tile_origin(gl.program_id(0), grid, PLAN)
    await_inputs(PDL)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        for k in range(0, depth, PLAN.depth):
            slot = count % PLAN.stages
            hopper.mbarrier.wait(empty.index(slot), (count // PLAN.stages & 1) ^ 1)
            landed = full.index(slot)
            hopper.mbarrier.expect(landed, (PLAN.tile_rows + PLAN.main + PLAN.rest) * 128)
            if PLAN.gated:
                tma_load(weight, [0, column, k], landed, weight_slots.index(slot))
            else:
                tma_load(weight, [column, k], landed, weight_slots.index(slot))
            if PLAN.rest:
                rest_slot = rest_slots.index(slot)
                tma_load(weight_rest, [column + PLAN.main, k], landed, rest_slot)
            for group in gl.static_range(2):
                x_slot = x_slots.index(slot * 2 + group)
                tma_load(x, [row + group * 64, k], landed, x_slot)
            count += 1
        row, column = tile_origin(gl.minimum(tile + gl.num_programs(0), tiles - 1), grid, PLAN)


@gluon_jit
def _fetch_stream(
    outputs: tl.tuple, staged: tl.tuple, landed: tl.tensor, row: tl.tensor, column: tl.tensor,
    PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Request what the result is added to, into the buffers from which the sum will leave."""
    hopper.tma.store_wait(0)
    sync_warps()
    hopper.mbarrier.expect(landed, 64 * PLAN.tile_columns * 2)
    tma_load(outputs[0], [row, column], landed, staged[0])
    if PLAN.rest:
        tma_load(outputs[1], [row, column + PLAN.main], landed, staged[1])


@gluon_jit
def _compute(work: tl.tuple, GROUP: tl.constexpr, PLAN: tl.constexpr, PDL: tl.constexpr) -> None:
    """One warpgroup's 64 rows of each tile."""
    ring, grid, sizes, x_scales, vectors, outputs, staging = work
    rows, width, depth = sizes
    accumulates = outputs[3]
    steps = gl.cdiv(depth, PLAN.depth)
    staged, stream_landed = (staging[0].index(GROUP), staging[1].index(GROUP)), staging[2].index(GROUP)
    done = 0
    await_inputs(PDL)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, column = tile_origin(tile, grid, PLAN)
        row += GROUP * 64
        first = done * steps
        # All that the epilogue reads is requested now, and arrives during the product.
        if PLAN.can_add:  # noqa: SIM102 (known at compile time, unlike the next)
            if accumulates != 0:
                _fetch_stream(outputs, staged, stream_landed, row, column, PLAN)
        columns = load_columns(vectors, column, width, PLAN.main, PLAN)
        columns_rest = columns
        if PLAN.rest:
            columns_rest = load_columns(vectors, column + PLAN.main, width, PLAN.rest, PLAN)

        index = gl.minimum(row_range(row), rows - 1)
        if PLAN.grouped:
            scales = x_scales + index.to(gl.int64) * steps
            main, rest = multiply_groups(ring, first, steps, scales, GROUP, PLAN)
            scale = (index * 0 + 1).to(gl.float32)
        else:
            scale = gl.load(x_scales + index)
            main, rest = multiply(ring, first, steps, GROUP, PLAN)

        if PLAN.gated:
            finish_gated(main, scale, columns, outputs, staged[0], row, column, sizes, PLAN)
        else:
            if PLAN.can_add:
                hopper.mbarrier.wait(stream_landed, done & 1, pred=accumulates != 0)
            hopper.tma.store_wait(0)
            sync_warps()
            finish_linear(main, scale, columns, outputs[0], accumulates, staged[0], row, column)
            if PLAN.rest:
                column += PLAN.main
                finish_linear(rest, scale, columns_rest, outputs[1], accumulates, staged[1], row, column)
        done += 1  # noqa: SIM113
    hopper.tma.store_wait(0)


@constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon_jit
def _slots(descriptor: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(
        descriptor.dtype, _stacked(COUNT, descriptor.block_shape), descriptor.layout
    )


@gluon_jit
def matmul_kernel(
    x: tl.tensor, weight: tl.tensor, weight_rest: tl.tensor, y: tl.tensor, y_rest: tl.tensor,
    x_scales: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, y_scales: tl.tensor,
    rows: tl.int32, width: tl.int32, depth_vectors: tl.int32, has_bias: tl.int32, accumulates: tl.int32,
    PLAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first five are TMA descriptors. Those named `rest` differ only in the width of their blocks."""
    depth = depth_vectors * 8
    weight_slots, staged = _slots(weight, PLAN.stages), _slots(y, 2)
    rest_slots, staged_rest = weight_slots, staged
    if PLAN.rest:
        rest_slots, staged_rest = _slots(weight_rest, PLAN.stages), _slots(y_rest, 2)
    x_slots = _slots(x, 2 * PLAN.stages)
    full, empty = new_ring(PLAN.stages, 2)
    ring = x_slots, weight_slots, rest_slots, full, empty
    # No barrier may be set up and go unused. Triton would give its memory to other data, and the GPU
    # writes its own copy of a barrier back there whenever it switches to another process.
    stream_landed = full
    if PLAN.can_add:
        stream_landed = new_barriers(2, 1)
    staging = staged, staged_rest, stream_landed
    hopper.fence_async_shared()
    grid = gl.cdiv(rows, PLAN.tile_rows), gl.cdiv(width, PLAN.tile_columns)
    sizes = rows, width, depth
    vectors = weight_scales, bias, has_bias
    outputs = y, y_rest, y_scales, accumulates
    work = ring, grid, sizes, x_scales, vectors, outputs, staging
    FIRST: tl.constexpr = 0
    SECOND: tl.constexpr = 1
    gl.warp_specialize(
        [
            (_compute, (work, FIRST, PLAN, PDL)),
            (_compute, (work, SECOND, PLAN, PDL)),
            (_fetch, ((x, weight, weight_rest), ring, grid, depth, PLAN, PDL)),
        ],
        [4, 1],  # the warps of the last two
        [232, 40],  # and their registers
    )
