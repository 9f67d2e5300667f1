"""The GEGLU GEMM for Hopper, in Gluon: one warpgroup fetches by TMA, and two multiply 64 rows each.

The tensor cores do not wait for GELU. A finished tile is rounded to 16 bits, which halves its registers, and
is *held*. It is gated a *chunk* at a time, during the first steps of the next tile. The warpgroups take turns
at the tensor cores, so that one multiplies while the other gates.

A product's width is a power of two, so a tile is in one or two parts: 80 columns are 64 and 16. Descriptors,
slots and sums come in tuples, with an item for each part.
"""

from __future__ import annotations

from compilefast.ops.attention.warpgroups import await_slot, claim, new_ring, pass_turn, release, take_turn
from compilefast.ops.gluon_tiles import halves, product_layout, slots_for, zero_sums
from compilefast.ops.prefetch import prefetch_upcoming
from compilefast.ops.primitives import await_inputs, gelu
from compilefast.ops.toolchain import INTERPRETED, gl, gluon_jit, hopper, sync_warps, tl, tma_load, tma_store


@gluon_jit
def _corner(tile: tl.tensor, grid: tl.tuple, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down bands of rows, so that those in flight share their operands in L2."""
    row_tiles, column_tiles, band = grid
    band_start = tile // (column_tiles * band) * band
    height = gl.minimum(row_tiles - band_start, band)
    within = tile - band_start * column_tiles
    return (band_start + within % height) * 128, within // height * COLUMNS


@gluon_jit
def _fetch(
    sources: tl.tuple, shared: tl.tuple, grid: tl.tuple, steps: tl.tensor, request: tl.tuple,
    COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    x, weights = sources
    x_slots, weight_slots, ring = shared
    count = 0
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, column = _corner(tile, grid, COLUMNS)
        for step in range(steps):
            slot, landed = claim(ring, count, (128 + 2 * COLUMNS) * 128)
            for part in gl.static_range(len(weights)):
                start = column + part * weight_slots[0].shape[2]
                tma_load(weights[part], [0, start, step * 64], landed, weight_slots[part].index(slot))
            for group in gl.static_range(2):
                tma_load(x, [row + group * 64, step * 64], landed, x_slots.index(slot * 2 + group))
            count += 1
    prefetch_upcoming(request, gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), PDL)


@gluon_jit
def _await_products(sums: tl.tuple, PENDING: tl.constexpr) -> tl.tuple:
    finished = hopper.warpgroup_mma_wait(PENDING, deps=sums)
    return (finished,) if len(sums) == 1 else finished


@gluon_jit
def _step(
    shared: tl.tuple, count: tl.tensor, sums: tl.tuple, IS_FIRST: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """Start this step's products, and wait for those of the step before."""
    x_slots, weight_slots, ring = shared
    slot = count % weight_slots[0].shape[0]
    await_slot(ring, count, True)
    x = x_slots.index(slot * 2 + GROUP)
    started: tl.tuple = ()
    take_turn(GROUP)
    for part in gl.static_range(len(sums)):
        weight = weight_slots[part].index(slot).reshape([sums[part].shape[1], 64]).permute([1, 0])
        started += (hopper.warpgroup_mma(x, weight, sums[part], use_acc=not IS_FIRST, is_async=True),)
    pass_turn(GROUP, 2)
    running = _await_products(started, len(sums))
    if not IS_FIRST:
        release(ring, count - 1)
    return running


@gluon_jit
def _packed(value: tl.tensor, gate: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Both in 16 bits, with the gate above the value. Apart, each would take a whole register."""
    if INTERPRETED:
        low, high = value.to(DTYPE).to(gl.uint16, bitcast=True), gate.to(DTYPE).to(gl.uint16, bitcast=True)
        pair = low.to(gl.uint32) | high.to(gl.uint32) << 16
    else:
        CONVERT: tl.constexpr = (
            "cvt.rn.f16x2.f32 $0, $2, $1;" if gl.float16 == DTYPE else "cvt.rn.bf16x2.f32 $0, $2, $1;"
        )
        pair = gl.inline_asm_elementwise(CONVERT, "=r,f,f", [value, gate], gl.uint32, is_pure=True, pack=1)
    return pair


@gluon_jit
def _chunks(tile: tl.tensor) -> tl.tuple:
    """Of 32 columns, or the whole of a narrower tile."""
    if tile.shape[1] == 128:
        left, right = halves(tile)
        chunks: tl.tuple = halves(left) + halves(right)
    elif tile.shape[1] == 64:
        chunks = halves(tile)
    else:
        chunks = (tile,)
    return chunks


@gluon_jit
def _hold(sums: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    held: tl.tuple = ()
    for part in gl.static_range(len(sums)):
        value, gate = halves(sums[part])
        held += _chunks(_packed(value, gate, DTYPE))
    return held


@gluon_jit
def _load_biases(terms: tl.tuple, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One column to a thread. In the tile's layout they would fill the registers."""
    bias, width, has_bias = terms
    column = first + gl.arange(0, 128, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0])))
    wanted = (column < width) & (has_bias != 0)
    return gl.load(bias + column, wanted, 0.0), gl.load(bias + width + column, wanted, 0.0)


@gluon_jit
def _biased(bits: tl.tensor, biases: tl.tensor, CHUNK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    bias = biases.slice(32 * CHUNK, bits.shape[1], 1).load(product_layout(bits.shape[1]))
    return bits.to(gl.uint16).to(DTYPE, bitcast=True).to(gl.float32) + bias


@gluon_jit
def _staged(staging: tl.tuple, CHUNK: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    WHOLE: tl.constexpr = staging[0].shape[0] // 2
    return staging[0].index(2 * CHUNK + GROUP) if CHUNK < WHOLE else staging[1].index(GROUP)


@gluon_jit
def _gate_chunk(
    held: tl.tuple, results: tl.tuple, row: tl.tensor, column: tl.tensor,
    CHUNK: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """The last chunk sends the tile off."""
    ys, staging, biases = results
    DTYPE: tl.constexpr = staging[0].dtype
    if CHUNK == 0:
        hopper.tma.store_wait(0)
        sync_warps()
    value = _biased(held[CHUNK], biases.index(2 * GROUP), CHUNK, DTYPE)
    gate = _biased(held[CHUNK] >> 16, biases.index(2 * GROUP + 1), CHUNK, DTYPE)
    _staged(staging, CHUNK, GROUP).store((value * gelu(gate, False)).to(DTYPE))
    if len(held) == CHUNK + 1:
        hopper.fence_async_shared()
        sync_warps()
        for chunk in gl.static_range(len(held)):
            y = ys[0] if held[chunk].shape[1] == 32 else ys[1]
            tma_store(y, [row + GROUP * 64, column + 32 * chunk], _staged(staging, chunk, GROUP))


@gluon_jit
def _multiply(
    results: tl.tuple, terms: tl.tuple, shared: tl.tuple, grid: tl.tuple, steps: tl.tensor,
    COLUMNS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    _, staging, biases = results
    _, weight_slots, ring = shared
    zeros: tl.tuple = ()
    for part in gl.static_range(len(weight_slots)):
        zeros += (zero_sums(2 * weight_slots[part].shape[2]),)
    held = _hold(zeros, staging[0].dtype)
    CHUNKS: tl.constexpr = len(held)
    row, column, count = 0, 0, 0
    if GROUP == 1:
        pass_turn(GROUP, 2)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        sums = zeros
        for chunk in gl.static_range(CHUNKS):
            sums = _step(shared, count + chunk, sums, chunk == 0, GROUP)
            if count > 0:
                _gate_chunk(held, results, row, column, chunk, GROUP)
        row, column = _corner(tile, grid, COLUMNS)
        value_bias, gate_bias = _load_biases(terms, column)
        for step in range(CHUNKS, steps):
            sums = _step(shared, count + step, sums, False, GROUP)
        count += steps
        biases.index(2 * GROUP).store(value_bias.to(gl.float32)[None, :])
        biases.index(2 * GROUP + 1).store(gate_bias.to(gl.float32)[None, :])
        sums = _await_products(sums, 0)
        release(ring, count - 1)
        held = _hold(sums, staging[0].dtype)
    for chunk in gl.static_range(CHUNKS):
        _gate_chunk(held, results, row, column, chunk, GROUP)
    hopper.tma.store_wait(0)


@gluon_jit
def overlapped_linear_geglu_kernel(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, weight_rest: tl.tensor, y_rest: tl.tensor,
    bias: tl.tensor, has_bias: tl.int32, row_tiles: tl.int32, band: tl.int32, width: tl.int32,
    steps: tl.int32,
    next_address: tl.int64, next_rows: tl.int32, next_stride: tl.int32, next_size: tl.int32,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile has at least as many steps as chunks."""
    MAIN: tl.constexpr = weight.block_shape[1]
    PARTS: tl.constexpr = 2 if MAIN < COLUMNS else 1
    weights, ys = (weight, weight_rest)[:PARTS], (y, y_rest)[:PARTS]
    weight_slots: tl.tuple = (slots_for(weight, STAGES),)
    staging: tl.tuple = (slots_for(y, 2 * MAIN // 32),)
    if PARTS > 1:
        weight_slots += (slots_for(weight_rest, STAGES),)
        staging += (slots_for(y_rest, 2),)
    shared = slots_for(x, 2 * STAGES), weight_slots, new_ring(STAGES, 2)
    hopper.fence_async_shared()
    grid = row_tiles, gl.cdiv(width, COLUMNS), band
    biases = gl.allocate_shared_memory(gl.float32, [4, 1, 128], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    results, terms = (ys, staging, biases), (bias, width, has_bias)
    request = next_address, next_rows, next_stride, next_size
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_fetch, ((x, weights), shared, grid, steps, request, COLUMNS, PDL)),
            (_multiply, (results, terms, shared, grid, steps, COLUMNS, 0)),
            (_multiply, (results, terms, shared, grid, steps, COLUMNS, 1)),
        ],
        [4, 4],
        [232, 232],
    )
