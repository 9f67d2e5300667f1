"""Flash attention in e4m3 for Hopper, in Gluon. It shares out its work as `self_attention_kernel` does.

Three things differ from 16 bits.

- FP8 products want the keys along a value's row, so the warpgroup that fetches also transposes V.
- They keep 14 bits of a sum, which would lose a key among thousands. So each tile of keys starts from
  zero, and the tiles are added in fp32.
- There is no exponential. The bits of an e4m3 number, read as an integer, are 8 times its logarithm to
  within 3%, which is as close as e4m3 rounds. So the odds are the scores, scaled and rounded to bytes. The
  tensor cores sum those very odds, by a product with ones, so that the weights add up to 1.
"""

from __future__ import annotations

from compilefast.ops.attention.self_attention_kernel import locate, masked, matrix, new_slots, share_out
from compilefast.ops.attention.warpgroups import (
    await_round,
    await_slot,
    claim,
    new_barriers,
    new_ring,
    release,
)
from compilefast.ops.fp8.matmul_epilogue import accumulator_layout, rescale
from compilefast.ops.primitives import await_inputs, to_e4m3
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
def _pairs_layout() -> object:
    """Of [128 keys, 32 pairs of channels], as `ldmatrix.trans` deals them out."""
    registers = [[1, 0], [8, 0], [16, 0], [32, 0], [64, 0]]
    lanes = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 8], [0, 16]], [], [128, 32])


@gluon_jit
def _in_operand_order(x: tl.tensor) -> tl.tensor:
    """Of 16 columns, a thread has two pairs of a product and four neighbours of an operand.

    This order makes those the same four, so that no value changes its thread.
    """
    return x.reshape([x.shape[0], x.shape[1] // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape(x.shape)


@gluon_jit
def _split_bytes(pairs: tl.tensor) -> tl.tensor:
    """In a new last dimension, as e4m3."""
    if INTERPRETED:
        bits = pairs.to(gl.uint16, bitcast=True)
        low, high = (bits & 255).to(gl.uint8), (bits >> 8).to(gl.uint8)
    else:
        low, high = gl.inline_asm_elementwise(
            "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;",
            "=&r,=r,r,r", [pairs], (gl.uint8, gl.uint8), is_pure=True, pack=4,
        )  # fmt: skip
    return gl.join(low, high).to(gl.float8e4nv, bitcast=True)


@gluon_jit
def _transpose_values(shared: tl.tuple, landing: tl.tensor, count: tl.tensor) -> None:
    """Of each 16 channels the even ones come first, which spares conflicts between banks."""
    _, _, v_slots, _, _, ring, transposed = shared
    await_slot(ring, count, True)
    values = _split_bytes(matrix(landing, count).load(_pairs_layout()))
    values = values.reshape([128, 4, 8, 2]).permute([1, 3, 2, 0]).reshape([64, 128])
    v_slots.index(count % v_slots.shape[0]).store(_in_operand_order(values))
    hopper.fence_async_shared()
    sync_warps()
    hopper.mbarrier.arrive(transposed.index(count % transposed.shape[0]))


@gluon_jit
def _fetch(
    sources: tl.tuple, landing: tl.tensor, shared: tl.tuple, work: tl.tuple, GROUPS: tl.constexpr,
    LEAD: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is requested LEAD steps before its values are transposed."""
    q, k, v = sources
    q_slots, k_slots, _, _, q_ring, ring, _ = shared
    keys, pieces, cuts = work
    # Otherwise it would wait for a slot that only a transposition still to come can free.
    gl.static_assert(q_ring[0].shape[0] > LEAD and ring[0].shape[0] > LEAD and landing.shape[0] > LEAD)
    done, count = 0, 0
    for piece in range(gl.program_id(0), pieces, gl.num_programs(0)):
        image, head, first = locate(piece, cuts)[:3]
        q_slot, q_landed = claim(q_ring, done, GROUPS * 64 * 64)
        for group in gl.static_range(GROUPS):
            corner = [image, head, (first + group) * 64, 0]
            tma_load(q, corner, q_landed, q_slots.index(q_slot * GROUPS + group))
        for key in range(0, keys, 128):
            slot, landed = claim(ring, count, 2 * 128 * 64)
            tma_load(k, [image, head, key, 0], landed, k_slots.index(slot))
            tma_load(v, [image, head, key, 0], landed, landing.index(count % landing.shape[0]))
            if count >= LEAD:
                _transpose_values(shared, landing, count - LEAD)
            count += 1
        done += 1  # noqa: SIM113 (Triton has no `enumerate`)
    for last in range(gl.maximum(count - LEAD, 0), count):
        _transpose_values(shared, landing, last)


@gluon_jit
def _as_odds(codes: tl.tensor) -> tl.tensor:
    """The e4m3 numbers whose bits are `codes` * 2^24, rounded, or 0 for those that are negative.

    That is the step of fp16's subnormals, so the low byte of a conversion to fp16 is the result.
    """
    if INTERPRETED:
        bits = gl.maximum(codes, 0.0).to(gl.float16).to(gl.uint16, bitcast=True).to(gl.uint8)
    else:
        bits = gl.inline_asm_elementwise(
            "{ .reg .b32 a, b; cvt.rn.relu.f16x2.f32 a, $2, $1; cvt.rn.relu.f16x2.f32 b, $4, $3;"
            " prmt.b32 $0, a, b, 0x6420; }",
            "=r,f,f,f,f", [codes], gl.uint8, is_pure=True, pack=4,
        )  # fmt: skip
    return bits.to(gl.float8e4nv, bitcast=True)


@gluon_jit
def _start_product(x: tl.tensor, rows: tl.tensor) -> tl.tensor:
    COLUMNS: tl.constexpr = rows.shape[0]
    unused = gl.zeros([64, COLUMNS], gl.float32, accumulator_layout(COLUMNS, 8))
    return hopper.warpgroup_mma(x, rows.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon_jit
def _attend_block(
    q: tl.tensor, shared: tl.tuple, count: tl.tensor, keys: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """A key's code is score * rate + offset, where the offset gives the best key so far the code of 448."""
    _, k_slots, v_slots, ones, _, ring, transposed = shared
    CODE: tl.constexpr = 2.0**-24
    rate = gl.maximum(scale * (8 * CODE * 1.4426950408889634), 1e-30)
    offset = gl.full([64], float("inf"), gl.float32, gl.SliceLayout(1, accumulator_layout(128, 8)))
    total = gl.zeros([64, 8], gl.float32, accumulator_layout(8, 8))
    mixed = gl.zeros([64, 64], gl.float32, accumulator_layout(64, 8))
    for key in range(0, keys, 128):
        await_slot(ring, count, True)
        scores = hopper.warpgroup_mma_wait(0, deps=(_start_product(q, matrix(k_slots, count)),))
        scores = masked(scores, keys - key)
        lower = gl.fma(gl.max(scores, 1), -rate, 126 * CODE)
        # It must not have been rounded up, since the next code is NaN's.
        lower = gl.minimum(offset, gl.fma(gl.abs(lower), -(2.0**-23), lower))
        shrink = gl.exp2((lower - offset) * (1 / (8 * CODE)))
        offset = lower
        codes = _in_operand_order(gl.fma(scores, rate, offset[:, None]))
        odds = _as_odds(gl.convert_layout(codes, gl.DotOperandLayout(0, accumulator_layout(64, 8), 4)))
        await_round(transposed, count, True)
        mixing = _start_product(odds, v_slots.index(count % v_slots.shape[0]))
        part, sums = hopper.warpgroup_mma_wait(0, deps=(mixing, _start_product(odds, ones)))
        release(ring, count)
        mixed = rescale(mixed, shrink, 8) + part
        total = rescale(total, shrink, 8) + sums
        count += 1
    # Beyond scores of 10^7, the offset's rounding can leave a row no odds. Its result is then zero.
    return rescale(mixed, 1.0 / gl.maximum(gl.max(total, 1), 2.0**-9), 8)


@gluon_jit
def _store(results: tl.tuple, block: tl.tensor, corner: tl.tuple, GROUP: tl.constexpr) -> None:
    y, y_slots, twin = results
    image, head, row = corner
    values = to_e4m3(block.reshape([64, 4, 2, 8]).permute([0, 1, 3, 2]).reshape([64, 64]))
    hopper.tma.store_wait(0)
    sync_warps()
    matrix(y_slots, GROUP).store(values)
    hopper.fence_async_shared()
    sync_warps()
    tma_store(y, [image, head, row, 0], y_slots.index(GROUP))
    if twin > 0:
        tma_store(y, [image + twin, head, row, 0], y_slots.index(GROUP))


@gluon_jit
def _attend(
    results: tl.tuple, shared: tl.tuple, work: tl.tuple, scales: tl.tensor,
    GROUP: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    q_slots, _, _, _, q_ring, ring, _ = shared
    keys, pieces, cuts = work
    steps = gl.cdiv(keys, 128)
    done = 0
    for piece in range(gl.program_id(0), pieces, gl.num_programs(0)):
        image, head, first, blocks = locate(piece, cuts)
        scale = gl.load(scales + head)
        await_slot(q_ring, done, True)
        if blocks > GROUP:
            block = _attend_block(matrix(q_slots, done * GROUPS + GROUP), shared, done * steps, keys, scale)
            _store(results, block, (image, head, (first + GROUP) * 64), GROUP)
        else:  # With no queries in this piece, it still keeps the slots moving.
            for count in range(done * steps, (done + 1) * steps):
                await_slot(ring, count, True)
                release(ring, count)
        release(q_ring, done)
        done += 1  # noqa: SIM113 (Triton has no `enumerate`)
    hopper.tma.store_wait(0)


@gluon_jit
def fp8_attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, y: tl.tensor, scales: tl.tensor,
    differences: tl.tensor, compared: tl.int32, images: tl.int32, heads: tl.int32, queries: tl.int32,
    keys: tl.int32, pieces: tl.int32, pieces_of_half: tl.int32,
    GROUPS: tl.constexpr, REGISTERS: tl.constexpr, STAGES: tl.constexpr, LEAD: tl.constexpr,
    VERDICTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Heads have 64 channels. Those of `v` come in pairs, as if in fp16."""
    ROWS: tl.constexpr = gl.NVMMASharedLayout(128, 8, 2)
    q_slots, k_slots, y_slots = new_slots(q, (LEAD + 1) * GROUPS), new_slots(k, STAGES), new_slots(y, GROUPS)
    landing = new_slots(v, LEAD + 1)
    v_slots = gl.allocate_shared_memory(k.dtype, [STAGES, 64, 128], ROWS)
    ones = gl.allocate_shared_memory(k.dtype, [8, 128], ROWS)
    # By their bits. The `ptxas` of Triton 3.6 fills half of a converted constant from another register.
    bits = gl.full([8, 128], 0x38, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    ones.store(bits.to(gl.float8e4nv, bitcast=True))
    q_ring, ring, transposed = new_ring(LEAD + 1, GROUPS), new_ring(STAGES, GROUPS), new_barriers(STAGES, 1)
    shared = q_slots, k_slots, v_slots, ones, q_ring, ring, transposed
    hopper.fence_async_shared()
    await_inputs(PDL)

    twin, pieces, cuts = share_out(
        differences, compared, images, heads, gl.cdiv(queries, 64), pieces, pieces_of_half, VERDICTS
    )
    work, results = (keys, pieces, cuts), (y, y_slots, twin)
    gl.warp_specialize(
        [
            (_fetch, ((q, k, v), landing, shared, work, GROUPS, LEAD)),
            (_attend, (results, shared, work, scales, 0, GROUPS)),
            (_attend, (results, shared, work, scales, 1, GROUPS)),
            (_attend, (results, shared, work, scales, 2, GROUPS)),
            (_attend, (results, shared, work, scales, 3, GROUPS)),
        ][: 1 + GROUPS],
        [4] * GROUPS,
        [REGISTERS] * GROUPS,
    )
