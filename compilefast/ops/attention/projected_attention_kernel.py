"""Cross-attention with its query projection for Hopper, in Gluon. The queries never leave the registers.

A program takes two heads of 64 channels, and up to three blocks of 64 queries, one for each warpgroup.
A fourth fetches by TMA. The keys are in two parts, of 64 and 16: descriptors and slots come in such pairs.
"""

from __future__ import annotations

from compilefast.ops.attention.warpgroups import await_slot, claim, new_barriers, new_ring, release
from compilefast.ops.gluon_tiles import halves, product_layout, slots_for, zero_sums
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import gl, gluon_jit, hopper, sync_warps, tl, tma_load, tma_store


@gluon_jit
def _matrix(slots: tl.tensor, index: tl.tensor) -> tl.tensor:
    return slots.index(index).reshape([slots.shape[2], slots.shape[3]])


@gluon_jit
def _fetch_context(sources: tl.tuple, context: tl.tuple, image: tl.tensor, channel: tl.tensor) -> None:
    slots, landed = context
    hopper.mbarrier.expect(landed.index(0), 4 * 80 * 128)
    for head in gl.static_range(2):
        for index in gl.static_range(4):
            corner = [image, index % 2 * 64, channel + head * 64]
            tma_load(sources[index], corner, landed.index(0), slots[index].index(head))


@gluon_jit
def _fetch(sources: tl.tuple, shared: tl.tuple, work: tl.tuple, PDL: tl.constexpr) -> None:
    """The other warpgroups touch no global memory until they have what this one fetches."""
    x, weight, context_sources = sources
    x_slots, weight_slots, ring, context = shared
    image, first, blocks, channel, steps = work
    await_inputs(PDL)
    for BLOCKS in gl.static_range(1, 4):  # A barrier's count of bytes has to be a constant.
        if blocks == BLOCKS:
            for step in range(steps):
                slot, landed = claim(ring, step, (128 + 64 * BLOCKS) * 128)
                tma_load(weight, [channel, step * 64], landed, weight_slots.index(slot))
                for group in gl.static_range(BLOCKS):
                    corner = [image, (first + group) * 64, step * 64]
                    tma_load(x, corner, landed, x_slots.index(slot * 3 + group))
                if step == weight_slots.shape[0] - 1:  # The ring is full, so this holds nothing up.
                    _fetch_context(context_sources, context, image, channel)


@gluon_jit
def _project(shared: tl.tuple, steps: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Each step starts its product, then waits for that of the step before."""
    x_slots, weight_slots, ring, _ = shared
    q = zero_sums(128)
    for step in range(steps):
        slot = step % weight_slots.shape[0]
        await_slot(ring, step, True)
        x, weight = _matrix(x_slots, slot * 3 + GROUP), weight_slots.index(slot).permute([1, 0])
        started = hopper.warpgroup_mma(x, weight, q, use_acc=True, is_async=True)
        q = hopper.warpgroup_mma_wait(1, deps=(started,))
        if step > 0:
            release(ring, step - 1)
    return hopper.warpgroup_mma_wait(0, deps=(q,))


@gluon_jit
def _as_operand(tile: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(tile, gl.DotOperandLayout(0, product_layout(COLUMNS), 2))


@gluon_jit
def _start_scores(q: tl.tensor, k: tl.tensor) -> tl.tensor:
    KEYS: tl.constexpr = k.shape[0]
    return hopper.warpgroup_mma(
        _as_operand(q, KEYS), k.permute([1, 0]), zero_sums(KEYS), use_acc=False, is_async=True
    )


@gluon_jit
def _masked(scores: tl.tensor, keys: tl.tensor, scale_log2: tl.tensor) -> tl.tensor:
    """Scaled before the mask, so that no multiply-add takes a rounded peak from an unrounded score."""
    key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, product_layout(scores.shape[1])))
    return gl.where((key < keys)[None, :], scores * scale_log2, -float("inf"))


@gluon_jit
def _by_rows(column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(column, gl.SliceLayout(1, product_layout(COLUMNS)))


@gluon_jit
def _attend_head(q: tl.tensor, slots: tl.tuple, softmax: tl.tuple, HEAD: tl.constexpr) -> tl.tensor:
    keys, scale_log2 = softmax
    started = _start_scores(q, _matrix(slots[0], HEAD)), _start_scores(q, _matrix(slots[1], HEAD))
    early, late, _ = hopper.warpgroup_mma_wait(0, deps=(started[0], started[1], q))
    early, late = _masked(early, keys, scale_log2), _masked(late, keys - 64, scale_log2)
    peak = gl.maximum(gl.max(early, 1), _by_rows(gl.max(late, 1), 64))
    early, late = gl.exp2(early - peak[:, None]), gl.exp2(late - _by_rows(peak, 16)[:, None])
    odds = _as_operand(early.to(q.dtype), 64), _as_operand(late.to(q.dtype), 64)
    values = _matrix(slots[2], HEAD), _matrix(slots[3], HEAD)
    mixing = hopper.warpgroup_mma(odds[0], values[0], zero_sums(64), use_acc=False, is_async=True)
    mixing = hopper.warpgroup_mma(odds[1], values[1], mixing, use_acc=True, is_async=True)
    inverse = 1.0 / (gl.sum(early, 1) + _by_rows(gl.sum(late, 1), 64))
    # The odds must keep their registers until the products have read them.
    mixed, _, _ = hopper.warpgroup_mma_wait(0, deps=(mixing, odds[0], odds[1]))
    return (mixed * inverse[:, None]).to(q.dtype)


@gluon_jit
def _attend(y: tl.tensor, shared: tl.tuple, work: tl.tuple, softmax: tl.tuple, GROUP: tl.constexpr) -> None:
    x_slots, _, ring, context = shared
    image, first, blocks, channel, steps = work
    if blocks > GROUP:
        queries = halves(_project(shared, steps, GROUP).to(y.dtype))
        hopper.mbarrier.wait(context[1].index(0), 0)
        sync_warps()  # The results leave from this warpgroup's slots of x, which all must have read.
        for head in gl.static_range(2):
            mixed = _attend_head(queries[head], context[0], softmax, head)
            _matrix(x_slots, head * 3 + GROUP).store(mixed)
            hopper.fence_async_shared()
            sync_warps()
            tma_store(y, [image, (first + GROUP) * 64, channel + head * 64], x_slots.index(head * 3 + GROUP))
        hopper.tma.store_wait(0)
    else:
        for step in range(steps):
            await_slot(ring, step, True)
            release(ring, step)


@gluon_jit
def projected_cross_attention_kernel(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor,
    k: tl.tensor, k_late: tl.tensor, v: tl.tensor, v_late: tl.tensor,
    pairs: tl.int32, blocks: tl.int32, pieces: tl.int32, steps: tl.int32, keys: tl.int32,
    scale_log2: tl.float32, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """An image's `blocks` are cut into `pieces`. There are at least as many steps as stages."""
    pair, piece = gl.program_id(0) % pairs, gl.program_id(0) // pairs % pieces
    size, larger = blocks // pieces, blocks % pieces
    first, own = piece * size + gl.minimum(piece, larger), size + gl.where(piece < larger, 1, 0)
    work = gl.program_id(0) // pairs // pieces, first, own, pair * 128, steps
    landed = new_barriers(1, 1)
    context = (slots_for(k, 2), slots_for(k_late, 2), slots_for(v, 2), slots_for(v_late, 2)), landed
    shared = slots_for(x, 3 * STAGES), slots_for(weight, STAGES), new_ring(STAGES, 3), context
    softmax = keys, scale_log2
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_fetch, ((x, weight, (k, k_late, v, v_late)), shared, work, PDL)),
            (_attend, (y, shared, work, softmax, 0)),
            (_attend, (y, shared, work, softmax, 1)),
            (_attend, (y, shared, work, softmax, 2)),
        ],
        [4, 4, 4],
        [160, 160, 160],
    )
