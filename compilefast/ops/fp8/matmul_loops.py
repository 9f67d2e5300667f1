"""How a warpgroup of `matmul_kernel` goes through the slots of one tile.

A product comes in two parts, `main` and `rest`, since widths must be powers of two: 160 is 128 + 32.
`first` counts the slots that earlier tiles have used.
"""

from __future__ import annotations

from compilefast.ops.fp8.matmul_epilogue import accumulator_layout, rescale
from compilefast.ops.toolchain import gl, gluon_jit, hopper, sync_warps, tl


@gluon_jit
def _zeros(PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    REST: tl.constexpr = PLAN.rest if PLAN.rest else 16
    main = gl.zeros([64, PLAN.main], gl.float32, accumulator_layout(PLAN.main, 8))
    return main, gl.zeros([64, REST], gl.float32, accumulator_layout(REST, 8))


@gluon_jit
def tile_origin(tile: tl.tensor, grid: tl.tuple, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down bands of rows, so that those in flight share their operands in L2."""
    row_tiles, column_tiles = grid
    band_start = tile // (column_tiles * PLAN.band) * PLAN.band
    height = gl.minimum(row_tiles - band_start, PLAN.band)
    within = tile - band_start * column_tiles
    return (band_start + within % height) * PLAN.tile_rows, within // height * PLAN.tile_columns


@gluon_jit
def _await_slot(ring: tl.tuple, count: tl.tensor, PLAN: tl.constexpr) -> None:
    hopper.mbarrier.wait(ring[3].index(count % PLAN.stages), count // PLAN.stages & 1)


@gluon_jit
def _release_slot(ring: tl.tuple, count: tl.tensor, wanted: tl.tensor, PLAN: tl.constexpr) -> None:
    sync_warps()  # One thread arrives for all four warps.
    hopper.mbarrier.arrive(ring[4].index(count % PLAN.stages), pred=wanted)


@gluon_jit
def _start_product(
    ring: tl.tuple, count: tl.tensor, total: tl.tensor, IS_REST: tl.constexpr, GROUP: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    weight = ring[2 if IS_REST else 1].index(count % PLAN.stages)
    if PLAN.gated:
        weight = weight.reshape([PLAN.main, PLAN.depth])
    x = ring[0].index(count % PLAN.stages * 2 + GROUP)
    return hopper.warpgroup_mma(x, weight.permute([1, 0]), total, use_acc=not PLAN.grouped, is_async=True)


@gluon_jit
def multiply(
    ring: tl.tuple, first: tl.tensor, steps: tl.tensor, GROUP: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each step starts its products, then waits for those of the step before."""
    main, rest = _zeros(PLAN)
    for step in range(steps):
        _await_slot(ring, first + step, PLAN)
        started = _start_product(ring, first + step, main, False, GROUP, PLAN)
        if PLAN.rest:
            started_rest = _start_product(ring, first + step, rest, True, GROUP, PLAN)
            main, rest = hopper.warpgroup_mma_wait(2, deps=(started, started_rest))
        else:
            main = hopper.warpgroup_mma_wait(1, deps=(started,))
        _release_slot(ring, first + step + PLAN.stages - 1, step > 0, PLAN)
    if PLAN.rest:
        main, rest = hopper.warpgroup_mma_wait(0, deps=(main, rest))
    else:
        main = hopper.warpgroup_mma_wait(0, deps=(main,))
    _release_slot(ring, first + steps - 1, True, PLAN)
    return main, rest


@gluon_jit
def multiply_groups(
    ring: tl.tuple, first: tl.tensor, steps: tl.tensor, scales: tl.tensor, GROUP: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """`multiply`, where each row has a scale for each step."""
    gl.static_assert(PLAN.rest > 0)
    main, rest = _zeros(PLAN)
    part, part_rest = main, rest
    scale = gl.load(scales)
    for step in range(steps):
        next_scale = gl.load(scales + gl.minimum(step + 1, steps - 1))
        _await_slot(ring, first + step, PLAN)
        started = _start_product(ring, first + step, part, False, GROUP, PLAN)
        started_rest = _start_product(ring, first + step, part_rest, True, GROUP, PLAN)
        part = hopper.warpgroup_mma_wait(1, deps=(started,))
        main += rescale(part, scale, 8)
        part_rest = hopper.warpgroup_mma_wait(0, deps=(started_rest,))
        _release_slot(ring, first + step, True, PLAN)
        rest += rescale(part_rest, scale, 8)
        scale = next_scale
    return main, rest
