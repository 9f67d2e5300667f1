"""Flash attention for Hopper, in Gluon: one warpgroup fetches by TMA, and two or three attend.

A piece of work is up to one block of a head's queries for each warpgroup. They share the keys and values,
which pass through rings of slots in shared memory. The warpgroups take turns at the tensor cores, so that
the others are in their softmax while one multiplies.

A tile's width is a power of two, so a head is in one or two parts: 72 channels are 64 and 16. TMA pads the
last part with zeros. Descriptors, slots and sums of values come in tuples, with an item for each part.

Keys and values share one ring where four slots of both fit. Otherwise each has its own, so that a slot
of keys is refilled a step sooner. Queries with just one slot move to registers, and free it for the next.
"""

from __future__ import annotations

from compilefast.ops.attention.warpgroups import await_slot, claim, new_ring, pass_turn, release, take_turn
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import (
    constexpr_function,
    gl,
    gluon_jit,
    hopper,
    sync_warps,
    tl,
    tma_load,
    tma_store,
)


@constexpr_function
def _product_layout(columns: int) -> object:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon_jit
def locate(piece: tl.tensor, cuts: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The image, the head, the first block of queries and the number of blocks.

    Every head is cut into `each` pieces, and the first `extra` heads into one more. A piece has `size`
    blocks or one fewer. All the large ones come first, so that the programs get equal shares of them.
    """
    heads, all_heads, blocks, each, extra, size = cuts
    large, large_in_extra = blocks - each * (size - 1), gl.maximum(blocks - (each + 1) * (size - 1), 0)
    all_large = extra * large_in_extra + (all_heads - extra) * large
    is_small = piece >= all_large
    piece -= gl.where(is_small, all_large, 0)
    alike_in_extra = gl.where(is_small, each + 1 - large_in_extra, large_in_extra)
    in_extra = piece < extra * alike_in_extra
    piece -= gl.where(in_extra, 0, extra * alike_in_extra)
    alike = gl.where(in_extra, alike_in_extra, gl.where(is_small, each - large, large))
    head = piece // alike + gl.where(in_extra, 0, extra)
    start = gl.where(is_small, gl.where(in_extra, large_in_extra, large) * size, 0)
    size -= gl.where(is_small, 1, 0)
    first = start + piece % alike * size
    return head // heads, head % heads, first, gl.minimum(size, blocks - first)


@gluon_jit
def matrix(slots: tl.tensor, count: tl.tensor) -> tl.tensor:
    return slots.index(count % slots.shape[0]).reshape([slots.shape[3], slots.shape[4]])


@gluon_jit
def _columns(block: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return block.slice(0, COLUMNS, 1) if block.shape[1] > COLUMNS else block


@gluon_jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, _product_layout(COLUMNS))


@gluon_jit
def _load(sources: tl.tuple, slots: tl.tuple, corner: tl.tuple, slot: tl.tensor, landed: tl.tensor) -> None:
    image, head, row = corner
    for part in gl.static_range(len(slots)):
        tma_load(sources[part], [image, head, row, part * slots[0].shape[4]], landed, slots[part].index(slot))


@gluon_jit
def _fetch(sources: tl.tuple, shared: tl.tuple, work: tl.tuple, GROUPS: tl.constexpr) -> None:
    q, k, v = sources
    q_slots, k_slots, v_slots, q_ring, rings = shared
    keys, pieces, cuts = work
    BLOCK_M: tl.constexpr = q_slots[0].shape[3]
    BLOCK_N: tl.constexpr = k_slots[0].shape[3]
    ROW_BYTES: tl.constexpr = 2 * (k_slots[0].shape[4] + (k_slots[1].shape[4] if len(k) > 1 else 0))
    done, count = 0, 0
    for piece in range(gl.program_id(0), pieces, gl.num_programs(0)):
        image, head, first, _ = locate(piece, cuts)
        q_slot, q_landed = claim(q_ring, done, GROUPS * BLOCK_M * ROW_BYTES)
        for group in gl.static_range(GROUPS):
            _load(q, q_slots, (image, head, (first + group) * BLOCK_M), q_slot * GROUPS + group, q_landed)
        if len(rings) > 1:  # The keys are a step ahead of the values, as they are used.
            slot, landed = claim(rings[0], count, BLOCK_N * ROW_BYTES)
            _load(k, k_slots, (image, head, 0), slot, landed)
        for key in range(0, keys, BLOCK_N):
            if len(rings) == 1:
                slot, landed = claim(rings[0], count, 2 * BLOCK_N * ROW_BYTES)
                _load(k, k_slots, (image, head, key), slot, landed)
            else:
                if key + BLOCK_N < keys:
                    slot, landed = claim(rings[0], count + 1, BLOCK_N * ROW_BYTES)
                    _load(k, k_slots, (image, head, key + BLOCK_N), slot, landed)
                slot, landed = claim(rings[1], count, BLOCK_N * ROW_BYTES)
            _load(v, v_slots, (image, head, key), slot, landed)
            count += 1
        done += 1  # noqa: SIM113 (Triton has no `enumerate`)


@gluon_jit
def _queries(slots: tl.tuple, count: tl.tensor, BLOCK_N: tl.constexpr, HELD: tl.constexpr) -> tl.tuple:
    q: tl.tuple = ()
    for part in gl.static_range(len(slots)):
        block = matrix(slots[part], count)
        q += (block.load(gl.DotOperandLayout(0, _product_layout(BLOCK_N), 2)) if HELD else block,)
    return q


@gluon_jit
def _start_scores(q: tl.tuple, k_slots: tl.tuple, count: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """A narrow head's last 16 channels are all padding, and are left out."""
    k = matrix(k_slots[0], count)
    scores = _zeros(q[0].shape[0], k.shape[0])
    if HEAD <= 48:
        k_main, k_rest = k.slice(0, 32, 1).permute([1, 0]), k.slice(32, 16, 1).permute([1, 0])
        main = hopper.warpgroup_mma(q[0].slice(0, 32, 1), k_main, scores, use_acc=False, is_async=True)
        started = hopper.warpgroup_mma(q[0].slice(32, 16, 1), k_rest, main, use_acc=True, is_async=True)
    else:
        started = hopper.warpgroup_mma(q[0], k.permute([1, 0]), scores, use_acc=False, is_async=True)
    if len(q) > 1:
        k_rest = matrix(k_slots[1], count).permute([1, 0])
        started = hopper.warpgroup_mma(q[1], k_rest, started, use_acc=True, is_async=True)
    return started


@gluon_jit
def _start_mixing(odds: tl.tensor, shared: tl.tuple, count: tl.tensor, mixed: tl.tuple) -> tl.tuple:
    _, _, v_slots, _, rings = shared
    if len(rings) > 1:
        await_slot(rings[1], count, True)
    started: tl.tuple = ()
    for part in gl.static_range(len(mixed)):
        v = _columns(matrix(v_slots[part], count), mixed[part].shape[1])
        started += (hopper.warpgroup_mma(odds, v, mixed[part], use_acc=True, is_async=True),)
    return started


@gluon_jit
def _finish_mixing(mixing: tl.tuple, odds: tl.tensor, rings: tl.tuple, count: tl.tensor) -> tl.tuple:
    """The odds must keep their registers until the products have read them."""
    mixed = hopper.warpgroup_mma_wait(0, deps=mixing + (odds,))  # noqa: RUF005 (Triton has no `*`)
    release(rings[len(rings) - 1], count)
    return mixed[: len(mixing)]


@gluon_jit
def _scaled(mixed: tl.tuple, factors: tl.tensor) -> tl.tuple:
    scaled: tl.tuple = ()
    for part in gl.static_range(len(mixed)):
        rows = gl.convert_layout(factors, gl.SliceLayout(1, mixed[part].type.layout))
        scaled += (mixed[part] * rows[:, None],)
    return scaled


@gluon_jit
def masked(scores: tl.tensor, keys: tl.tensor) -> tl.tensor:
    BLOCK_N: tl.constexpr = scores.shape[1]
    if keys < BLOCK_N:
        key = gl.arange(0, BLOCK_N, gl.SliceLayout(0, scores.type.layout))
        # Only bits 1 and 2 depend on the lane. The rest are constants, which take no registers.
        scores = gl.where(((key & ~6) < keys - (key & 6))[None, :], scores, -float("inf"))
    return scores


@gluon_jit
def _lane_sums(odds: tl.tensor) -> tl.tensor:
    """Four lanes hold a row, in pairs of columns. Each sums its own, which needs no shuffle."""
    BLOCK_M: tl.constexpr = odds.shape[0]
    BLOCK_N: tl.constexpr = odds.shape[1]
    return gl.sum(gl.sum(odds.reshape([BLOCK_M, BLOCK_N // 8, 4, 2]), 3), 1)


@gluon_jit
def _rate(top: tl.tensor, scaling: tl.tuple) -> tl.tensor:
    """What multiplies the scores of a row whose highest is `top`. See `_scaling` in the launcher."""
    scale_log2, limit, power_of_2 = scaling
    return gl.where(gl.abs(top) < limit, scale_log2, power_of_2)


@gluon_jit
def _odds(scores: tl.tensor, rate: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return gl.exp2(gl.fma(scores, rate[:, None], -1.0 * peak[:, None]))


@gluon_jit
def _attend_block(
    q: tl.tuple, shared: tl.tuple, count: tl.tensor, keys: tl.tensor, scaling: tl.tuple,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, HEAD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each step's softmax runs while the tensor cores mix the values of the step before."""
    _, k_slots, _, _, rings = shared
    BLOCK_N: tl.constexpr = k_slots[0].shape[3]
    DTYPE: tl.constexpr = k_slots[0].dtype
    MIXED: tl.constexpr = _product_layout(q[0].shape[1])
    ODDS: tl.constexpr = gl.DotOperandLayout(0, MIXED, 2)
    await_slot(rings[0], count, True)
    scores = hopper.warpgroup_mma_wait(0, deps=(_start_scores(q, k_slots, count, HEAD),))
    if len(rings) > 1:
        release(rings[0], count)
    scores = masked(scores, keys)
    top = gl.max(scores, 1)
    rate = _rate(top, scaling)
    peak = top * rate
    exact_odds = _odds(scores, rate, peak)
    total = _lane_sums(exact_odds)
    odds = gl.convert_layout(exact_odds.to(DTYPE), ODDS)
    mixed: tl.tuple = (_zeros(q[0].shape[0], q[0].shape[1]),)
    if len(q) > 1:  # With sums for the padding too, three warpgroups would run out of registers.
        mixed += (_zeros(q[0].shape[0], HEAD - q[0].shape[1]),)
    await_slot(rings[0], count + 1, keys > BLOCK_N)
    for key in range(BLOCK_N, keys, BLOCK_N):
        take_turn(GROUP)
        scoring = _start_scores(q, k_slots, count + 1, HEAD)
        mixing = _start_mixing(odds, shared, count, mixed)
        pass_turn(GROUP, GROUPS)
        scores = hopper.warpgroup_mma_wait(len(mixing), deps=(scoring,))
        if len(rings) > 1:
            release(rings[0], count + 1)
        scores = masked(scores, keys - key)
        top = gl.maximum(top, gl.max(scores, 1))
        rate = _rate(top, scaling)
        # The maximum keeps the product out of a multiply-add below, where it would go unrounded.
        higher = gl.maximum(peak, top * rate)
        shrink = gl.exp2(peak - higher)
        peak = higher
        exact_odds = _odds(scores, rate, peak)
        total *= gl.convert_layout(shrink, gl.SliceLayout(1, total.type.layout))[:, None]
        total += _lane_sums(exact_odds)
        # This wait is a loop, which keeps ptxas from moving the wait below it ahead of the softmax.
        await_slot(rings[0], count + 2, key + BLOCK_N < keys)
        mixed = _scaled(_finish_mixing(mixing, odds, rings, count), shrink)
        odds = gl.convert_layout(exact_odds.to(DTYPE), ODDS)
        count += 1
    mixed = _finish_mixing(_start_mixing(odds, shared, count, mixed), odds, rings, count)
    # The best key's odds count as they were rounded, so that the rounding cancels where that key dominates.
    best = gl.exp2(gl.fma(top, _rate(top, scaling), -1.0 * peak))
    rounding = gl.convert_layout(best.to(DTYPE).to(gl.float32) - best, gl.SliceLayout(1, MIXED))
    return _scaled(mixed, 1.0 / (gl.convert_layout(gl.sum(total, 1), gl.SliceLayout(1, MIXED)) + rounding))


@gluon_jit
def _sit_out(
    rings: tl.tuple, count: tl.tensor, steps: tl.tensor, GROUP: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """A warpgroup with no queries in this piece still keeps the slots and the turns moving."""
    for step in range(steps):
        if step > 0:
            take_turn(GROUP)
            pass_turn(GROUP, GROUPS)
        for ring in gl.static_range(len(rings)):
            await_slot(rings[ring], count + step, True)
            release(rings[ring], count + step)


@gluon_jit
def _store(results: tl.tuple, block: tl.tuple, corner: tl.tuple, GROUP: tl.constexpr) -> None:
    y, y_slots, twin = results
    image, head, row = corner
    rounded = [part.to(y_slots[0].dtype) for part in block]
    hopper.tma.store_wait(0)
    sync_warps()
    for part in gl.static_range(len(y)):
        _columns(matrix(y_slots[part], GROUP), block[part].shape[1]).store(rounded[part])
    hopper.fence_async_shared()
    sync_warps()
    for part in gl.static_range(len(y)):
        staged = y_slots[part].index(GROUP)
        tma_store(y[part], [image, head, row, part * block[0].shape[1]], staged)
        if twin > 0:
            tma_store(y[part], [image + twin, head, row, part * block[0].shape[1]], staged)


@gluon_jit
def _attend(
    results: tl.tuple, shared: tl.tuple, work: tl.tuple, scaling: tl.tuple,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, HEAD: tl.constexpr,
) -> None:  # fmt: skip
    q_slots, k_slots, _, q_ring, rings = shared
    keys, pieces, cuts = work
    BLOCK_M: tl.constexpr = q_slots[0].shape[3]
    BLOCK_N: tl.constexpr = k_slots[0].shape[3]
    HELD: tl.constexpr = q_slots[0].shape[0] == GROUPS
    steps = gl.cdiv(keys, BLOCK_N)
    if GROUP == GROUPS - 1:
        pass_turn(GROUP, GROUPS)
    done = 0
    for piece in range(gl.program_id(0), pieces, gl.num_programs(0)):
        image, head, first, blocks = locate(piece, cuts)
        await_slot(q_ring, done, True)
        q = _queries(q_slots, done * GROUPS + GROUP, BLOCK_N, HELD)
        if HELD:
            hopper.fence_async_shared()
            release(q_ring, done)
        if blocks > GROUP:
            block = _attend_block(q, shared, done * steps, keys, scaling, GROUP, GROUPS, HEAD)
            _store(results, block, (image, head, (first + GROUP) * BLOCK_M), GROUP)
        else:
            _sit_out(rings, done * steps, steps, GROUP, GROUPS)
        if not HELD:
            release(q_ring, done)
        done += 1  # noqa: SIM113 (Triton has no `enumerate`)
    hopper.tma.store_wait(0)


@gluon_jit
def new_slots(x: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(x.dtype, [SLOTS, 1, 1, x.block_shape[2], x.block_shape[3]], x.layout)


@gluon_jit
def _slots(parts: tl.tuple, SLOTS: tl.constexpr) -> tl.tuple:
    return [new_slots(x, SLOTS) for x in parts]


@gluon_jit
def share_out(
    differences: tl.tensor, compared: tl.tensor, images: tl.tensor, heads: tl.tensor, blocks: tl.tensor,
    pieces: tl.tensor, pieces_of_half: tl.tensor, VERDICTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """How many images lie between equal halves, or else 0; the pieces to compute; the cuts for `locate`."""
    twin = 0
    if compared != 0:
        verdict = gl.arange(0, VERDICTS, gl.BlockedLayout([VERDICTS // 32], [32], [4], [0]))
        if gl.max(gl.load(differences + verdict), 0) == 0:
            twin, pieces = images // 2, pieces_of_half
    all_heads = (images - twin) * heads
    each = pieces // all_heads
    return twin, pieces, (heads, all_heads, blocks, each, pieces - each * all_heads, gl.cdiv(blocks, each))


@gluon_jit
def self_attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, y: tl.tensor,
    q_rest: tl.tensor, k_rest: tl.tensor, v_rest: tl.tensor, y_rest: tl.tensor,
    differences: tl.tensor, compared: tl.int32,
    images: tl.int32, heads: tl.int32, keys: tl.int32, pieces: tl.int32, pieces_of_half: tl.int32,
    scale_log2: tl.float32, limit: tl.float32, power_of_2: tl.float32, queries: tl.int32,
    HEAD: tl.constexpr, GROUPS: tl.constexpr, Q_STAGES: tl.constexpr, K_STAGES: tl.constexpr,
    V_STAGES: tl.constexpr, VERDICTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """If the batch's halves were `compared` and all `differences` are 0, the first is written to both."""
    PARTS: tl.constexpr = 2 if q.block_shape[3] < HEAD else 1
    qs, ks, vs, ys = (q, q_rest)[:PARTS], (k, k_rest)[:PARTS], (v, v_rest)[:PARTS], (y, y_rest)[:PARTS]
    q_slots, k_slots, v_slots = _slots(qs, Q_STAGES * GROUPS), _slots(ks, K_STAGES), _slots(vs, V_STAGES)
    y_slots = _slots(ys, GROUPS)
    q_ring, k_ring = new_ring(Q_STAGES, GROUPS), new_ring(K_STAGES, GROUPS)
    rings = (k_ring,) if K_STAGES == V_STAGES and K_STAGES >= 4 else (k_ring, new_ring(V_STAGES, GROUPS))
    shared = q_slots, k_slots, v_slots, q_ring, rings
    hopper.fence_async_shared()
    await_inputs(PDL)

    blocks = gl.cdiv(queries, q.block_shape[2])
    twin, pieces, cuts = share_out(
        differences, compared, images, heads, blocks, pieces, pieces_of_half, VERDICTS
    )
    work = keys, pieces, cuts
    results, scaling = (ys, y_slots, twin), (scale_log2, limit, power_of_2)
    # The first partition gets the registers that are left. Attending there, ptxas would spill.
    gl.warp_specialize(
        [
            (_fetch, ((qs, ks, vs), shared, work, GROUPS)),
            (_attend, (results, shared, work, scaling, 0, GROUPS, HEAD)),
            (_attend, (results, shared, work, scaling, 1, GROUPS, HEAD)),
            (_attend, (results, shared, work, scaling, 2, GROUPS, HEAD)),
        ][: 1 + GROUPS],
        [4] * GROUPS,
        [160 if GROUPS == 3 else 232] * GROUPS,
    )
