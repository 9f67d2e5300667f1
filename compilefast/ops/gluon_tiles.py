"""A Gluon warpgroup's tiles of 64 rows, in registers and in shared memory."""

from __future__ import annotations

from compilefast.ops.toolchain import constexpr_function, gl, gluon_jit, tl


@constexpr_function
def product_layout(columns: int) -> object:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon_jit
def zero_sums(COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon_jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and the right one. No value leaves its register."""
    HALF: tl.constexpr = tile.shape[1] // 2
    left, right = gl.split(tile.reshape([64, 2, HALF]).permute([0, 2, 1]))
    return gl.convert_layout(left, product_layout(HALF)), gl.convert_layout(right, product_layout(HALF))


@constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon_jit
def slots_for(descriptor: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    SHAPE: tl.constexpr = _stacked(COUNT, descriptor.block_shape)
    return gl.allocate_shared_memory(descriptor.dtype, SHAPE, descriptor.layout)
