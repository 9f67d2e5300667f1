"""Flash attention for Hopper, in Gluon: one warpgroup fetches by TMA, and three attend.

A piece of work is up to three blocks of one head's queries, one for each warpgroup. They share the keys
and values, which pass through a ring of slots in shared memory. The warpgroups take turns at the tensor
cores, so that two are in their softmax while the third multiplies.
"""

from __future__ import annotations

from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import (
    INTERPRETED,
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
def _locate(piece: tl.tensor, cuts: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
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
def _ring(SLOTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A slot's `full` barrier says that its bytes have landed, and `empty` that all have read them."""
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], hopper.mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], hopper.mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        hopper.mbarrier.init(full.index(slot), count=1)
        hopper.mbarrier.init(empty.index(slot), count=3)
    return full, empty


@gluon_jit
def _claim(ring: tl.tuple, count: tl.tensor, BYTES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    full, empty = ring
    slot = count % full.shape[0]
    hopper.mbarrier.wait(empty.index(slot), (count // full.shape[0] & 1) ^ 1)
    sync_warps()  # A warp that fell behind could miss a phase.
    hopper.mbarrier.expect(full.index(slot), BYTES)
    return slot, full.index(slot)


@gluon_jit
def _await_slot(ring: tl.tuple, count: tl.tensor, wanted: tl.tensor) -> None:
    full, _ = ring
    hopper.mbarrier.wait(full.index(count % full.shape[0]), count // full.shape[0] & 1, pred=wanted)


@gluon_jit
def _release(ring: tl.tuple, count: tl.tensor) -> None:
    _, empty = ring
    sync_warps()  # One thread arrives for all four warps.
    hopper.mbarrier.arrive(empty.index(count % empty.shape[0]))


@gluon_jit
def _turn(INSTRUCTION: tl.constexpr, GROUP: tl.constexpr) -> None:
    """Named barriers 8 to 10, which Triton leaves free, each join a warpgroup to the one before it."""
    if not INTERPRETED:
        barrier = gl.to_tensor(8 + GROUP % 3)
        gl.inline_asm_elementwise(INSTRUCTION, "=r,r", [barrier], gl.int32, is_pure=False, pack=1)


@gluon_jit
def _take_turn(GROUP: tl.constexpr) -> None:
    _turn("bar.sync $1, 256;", GROUP)


@gluon_jit
def _pass_turn(GROUP: tl.constexpr) -> None:
    _turn("bar.arrive $1, 256;", GROUP + 1)


@gluon_jit
def _matrix(slots: tl.tensor, count: tl.tensor) -> tl.tensor:
    return slots.index(count % slots.shape[0]).reshape([slots.shape[3], slots.shape[4]])


@gluon_jit
def _fetch(sources: tl.tuple, shared: tl.tuple, work: tl.tuple) -> None:
    """A row in shared memory has 128 bytes: TMA pads a head to 64 channels with zeros."""
    q, k, v = sources
    q_slots, k_slots, v_slots, q_ring, ring = shared
    tokens, pieces, cuts = work
    BLOCK_M: tl.constexpr = q_slots.shape[3]
    BLOCK_N: tl.constexpr = k_slots.shape[3]
    done, count = 0, 0
    for piece in range(gl.program_id(0), pieces, gl.num_programs(0)):
        image, head, first, _ = _locate(piece, cuts)
        q_slot, q_landed = _claim(q_ring, done, 3 * BLOCK_M * 128)
        for group in gl.static_range(3):
            position = [image, head, (first + group) * BLOCK_M, 0]
            tma_load(q, position, q_landed, q_slots.index(q_slot * 3 + group))
        for key in range(0, tokens, BLOCK_N):
            slot, landed = _claim(ring, count, 2 * BLOCK_N * 128)
            tma_load(k, [image, head, key, 0], landed, k_slots.index(slot))
            tma_load(v, [image, head, key, 0], landed, v_slots.index(slot))
            count += 1
        done += 1  # noqa: SIM113 (Triton has no `enumerate`)


@gluon_jit
def _start_scores(q: tl.tensor, k: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    """A narrow head's last 16 channels are all padding, and are left out."""
    BLOCK_M: tl.constexpr = q.shape[0]
    BLOCK_N: tl.constexpr = k.shape[0]
    scores = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, _product_layout(BLOCK_N))
    if NARROW:
        k_main, k_rest = k.slice(0, 32, 1).permute([1, 0]), k.slice(32, 16, 1).permute([1, 0])
        main = hopper.warpgroup_mma(q.slice(0, 32, 1), k_main, scores, use_acc=False, is_async=True)
        started = hopper.warpgroup_mma(q.slice(32, 16, 1), k_rest, main, use_acc=True, is_async=True)
    else:
        started = hopper.warpgroup_mma(q, k.permute([1, 0]), scores, use_acc=False, is_async=True)
    return started


@gluon_jit
def _masked(scores: tl.tensor, keys: tl.tensor) -> tl.tensor:
    BLOCK_N: tl.constexpr = scores.shape[1]
    if keys < BLOCK_N:
        key = gl.arange(0, BLOCK_N, gl.SliceLayout(0, _product_layout(BLOCK_N)))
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
    q: tl.tensor, shared: tl.tuple, count: tl.tensor, tokens: tl.tensor, scaling: tl.tuple,
    GROUP: tl.constexpr, NARROW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each step's softmax runs while the tensor cores mix the values of the step before."""
    _, k_slots, v_slots, _, ring = shared
    BLOCK_N: tl.constexpr = k_slots.shape[3]
    BLOCK_M: tl.constexpr = q.shape[0]
    MIXED: tl.constexpr = _product_layout(64)
    ODDS: tl.constexpr = gl.DotOperandLayout(0, MIXED, 2)
    _await_slot(ring, count, True)
    scores = hopper.warpgroup_mma_wait(0, deps=(_start_scores(q, _matrix(k_slots, count), NARROW),))
    scores = _masked(scores, tokens)
    top = gl.max(scores, 1)
    rate = _rate(top, scaling)
    peak = top * rate
    exact_odds = _odds(scores, rate, peak)
    total = _lane_sums(exact_odds)
    odds = gl.convert_layout(exact_odds.to(q.dtype), ODDS)
    mixed = gl.zeros([BLOCK_M, 64], gl.float32, MIXED)
    _await_slot(ring, count + 1, tokens > BLOCK_N)
    for key in range(BLOCK_N, tokens, BLOCK_N):
        _take_turn(GROUP)
        scoring = _start_scores(q, _matrix(k_slots, count + 1), NARROW)
        mixing = hopper.warpgroup_mma(odds, _matrix(v_slots, count), mixed, use_acc=True, is_async=True)
        _pass_turn(GROUP)
        scores = _masked(hopper.warpgroup_mma_wait(1, deps=(scoring,)), tokens - key)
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
        _await_slot(ring, count + 2, key + BLOCK_N < tokens)
        mixed, odds = hopper.warpgroup_mma_wait(0, deps=(mixing, odds))
        _release(ring, count)
        mixed *= gl.convert_layout(shrink, gl.SliceLayout(1, MIXED))[:, None]
        odds = gl.convert_layout(exact_odds.to(q.dtype), ODDS)
        count += 1
    mixing = hopper.warpgroup_mma(odds, _matrix(v_slots, count), mixed, use_acc=True, is_async=True)
    mixed, odds = hopper.warpgroup_mma_wait(0, deps=(mixing, odds))
    _release(ring, count)
    # The best key's odds count as they were rounded, so that the rounding cancels where that key dominates.
    best = gl.exp2(gl.fma(top, _rate(top, scaling), -1.0 * peak))
    rounding = gl.convert_layout(best.to(q.dtype).to(gl.float32) - best, gl.SliceLayout(1, MIXED))
    inverse = 1.0 / (gl.convert_layout(gl.sum(total, 1), gl.SliceLayout(1, MIXED)) + rounding)
    return (mixed * inverse[:, None]).to(q.dtype)


@gluon_jit
def _sit_out(ring: tl.tuple, count: tl.tensor, steps: tl.tensor, GROUP: tl.constexpr) -> None:
    """A warpgroup with no queries in this piece still keeps the slots and the turns moving."""
    for step in range(steps):
        if step > 0:
            _take_turn(GROUP)
            _pass_turn(GROUP)
        _await_slot(ring, count + step, True)
        _release(ring, count + step)


@gluon_jit
def _attend(
    results: tl.tuple, shared: tl.tuple, work: tl.tuple, scaling: tl.tuple,
    GROUP: tl.constexpr, NARROW: tl.constexpr,
) -> None:  # fmt: skip
    y, y_slots, twin = results
    q_slots, k_slots, _, q_ring, ring = shared
    tokens, pieces, cuts = work
    BLOCK_M: tl.constexpr = q_slots.shape[3]
    steps = gl.cdiv(tokens, k_slots.shape[3])
    staged = y_slots.index(GROUP)
    if GROUP == 2:
        _pass_turn(GROUP)
    done = 0
    for piece in range(gl.program_id(0), pieces, gl.num_programs(0)):
        image, head, first, blocks = _locate(piece, cuts)
        _await_slot(q_ring, done, True)
        if blocks > GROUP:
            q = _matrix(q_slots, done * 3 + GROUP)
            block = _attend_block(q, shared, done * steps, tokens, scaling, GROUP, NARROW)
            hopper.tma.store_wait(0)
            sync_warps()
            staged.reshape([BLOCK_M, 64]).store(block)
            hopper.fence_async_shared()
            sync_warps()
            row = (first + GROUP) * BLOCK_M
            tma_store(y, [image, head, row, 0], staged)
            if twin > 0:
                tma_store(y, [image + twin, head, row, 0], staged)
        else:
            _sit_out(ring, done * steps, steps, GROUP)
        _release(q_ring, done)
        done += 1  # noqa: SIM113 (Triton has no `enumerate`)
    hopper.tma.store_wait(0)


@gluon_jit
def self_attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, y: tl.tensor, differences: tl.tensor, compared: tl.int32,
    images: tl.int32, heads: tl.int32, tokens: tl.int32, pieces: tl.int32, pieces_of_half: tl.int32,
    scale_log2: tl.float32, limit: tl.float32, power_of_2: tl.float32,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, NARROW: tl.constexpr,
    VERDICTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """If the batch's halves were `compared` and all `differences` are 0, the first is written to both."""
    q_slots = gl.allocate_shared_memory(q.dtype, [2 * 3, 1, 1, BLOCK_M, 64], q.layout)
    k_slots = gl.allocate_shared_memory(q.dtype, [STAGES, 1, 1, BLOCK_N, 64], q.layout)
    v_slots = gl.allocate_shared_memory(q.dtype, [STAGES, 1, 1, BLOCK_N, 64], q.layout)
    y_slots = gl.allocate_shared_memory(q.dtype, [3, 1, 1, BLOCK_M, 64], q.layout)
    shared = q_slots, k_slots, v_slots, _ring(2), _ring(STAGES)
    hopper.fence_async_shared()
    await_inputs(PDL)

    twin = 0
    if compared != 0:
        verdict = gl.arange(0, VERDICTS, gl.BlockedLayout([VERDICTS // 32], [32], [4], [0]))
        if gl.max(gl.load(differences + verdict), 0) == 0:
            twin, pieces = images // 2, pieces_of_half
    all_heads, blocks = (images - twin) * heads, gl.cdiv(tokens, BLOCK_M)
    each = pieces // all_heads
    work = tokens, pieces, (heads, all_heads, blocks, each, pieces - each * all_heads, gl.cdiv(blocks, each))
    results, scaling = (y, y_slots, twin), (scale_log2, limit, power_of_2)
    # The first partition gets the registers that are left. Attending there, ptxas would spill.
    gl.warp_specialize(
        [
            (_fetch, ((q, k, v), shared, work)),
            (_attend, (results, shared, work, scaling, 0, NARROW)),
            (_attend, (results, shared, work, scaling, 1, NARROW)),
            (_attend, (results, shared, work, scaling, 2, NARROW)),
        ],
        [4, 4, 4],
        [160, 160, 160],
    )
