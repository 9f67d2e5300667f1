"""How a Gluon kernel's warpgroups wait for each other: rings of slots, and turns at the tensor cores."""

from __future__ import annotations

from compilefast.ops.toolchain import INTERPRETED, gl, gluon_jit, hopper, sync_warps, tl


@gluon_jit
def new_barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        hopper.mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon_jit
def new_ring(SLOTS: tl.constexpr, READERS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A slot's `full` barrier says that its bytes have landed, and `empty` that all have read them."""
    return new_barriers(SLOTS, 1), new_barriers(SLOTS, READERS)


@gluon_jit
def claim(ring: tl.tuple, count: tl.tensor, BYTES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    full, empty = ring
    slot = count % full.shape[0]
    hopper.mbarrier.wait(empty.index(slot), (count // full.shape[0] & 1) ^ 1)
    sync_warps()  # A warp that fell behind could miss a phase.
    hopper.mbarrier.expect(full.index(slot), BYTES)
    return slot, full.index(slot)


@gluon_jit
def await_round(barriers: tl.tensor, count: tl.tensor, wanted: tl.tensor) -> None:
    """Wait for the barrier whose turn it is at `count`, as they go round."""
    size: tl.constexpr = barriers.shape[0]
    hopper.mbarrier.wait(barriers.index(count % size), count // size & 1, pred=wanted)


@gluon_jit
def await_slot(ring: tl.tuple, count: tl.tensor, wanted: tl.tensor) -> None:
    await_round(ring[0], count, wanted)


@gluon_jit
def release(ring: tl.tuple, count: tl.tensor) -> None:
    _, empty = ring
    sync_warps()  # One thread arrives for all four warps.
    hopper.mbarrier.arrive(empty.index(count % empty.shape[0]))


@gluon_jit
def _turn(INSTRUCTION: tl.constexpr, GROUP: tl.constexpr) -> None:
    """Named barriers 8 to 10, which Triton leaves free, each join a warpgroup to the one before it."""
    if not INTERPRETED:
        barrier = gl.to_tensor(8 + GROUP)
        gl.inline_asm_elementwise(INSTRUCTION, "=r,r", [barrier], gl.int32, is_pure=False, pack=1)


@gluon_jit
def take_turn(GROUP: tl.constexpr) -> None:
    _turn("bar.sync $1, 256;", GROUP)


@gluon_jit
def pass_turn(GROUP: tl.constexpr, GROUPS: tl.constexpr) -> None:
    _turn("bar.arrive $1, 256;", (GROUP + 1) % GROUPS)
