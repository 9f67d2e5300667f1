"""What the products in plain Triton share: their loop, the order of their tiles, and the rule for taking one.

They need no TMA and no warpgroups, so any card from Ampere on can run them. None has been timed on such a
card. So one replaces the library's product only where the memory traffic that it saves would pay for a
product that is a tenth slower.
"""

from __future__ import annotations

from compilefast.ops.dispatch import Card
from compilefast.ops.toolchain import jit, tl

# Three steps in flight are 48 KB for a tile of 128 x 128, so two programs share an RTX card's multiprocessor,
# and each hides the other's epilogue.
STEP_BYTES = 64
STAGES = 4

SLOWDOWN = 1.1
# 16-bit operations in the time of one byte from memory, by an RTX 3060's data sheet. Larger and later cards
# do more, so they gain more from each byte saved.
OPERATIONS_PER_BYTE = 70


def pays(card: Card, operations: float, library_operations: float, saved_bytes: float) -> bool:
    """`operations` include the empty parts of tiles. One in FP8 counts as half."""
    library_cost = library_operations + OPERATIONS_PER_BYTE * saved_bytes
    return card.multiplies_by_warps and SLOWDOWN * operations <= library_cost


@jit
def banded_tile(row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile. They go down bands of 8, so that those in flight share their operands in L2."""
    band, place = tl.program_id(0) // (8 * column_tiles), tl.program_id(0) % (8 * column_tiles)
    height = tl.minimum(row_tiles - 8 * band, 8)
    return 8 * band + place % height, place // height


@jit
def add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, depth: tl.tensor, STEP_BYTES: tl.constexpr
) -> tl.tensor:
    """total + left @ right.T, given the address of each operand's rows. Every one of those must exist."""
    DEPTH: tl.constexpr = 8 * STEP_BYTES // left.dtype.element_ty.primitive_bitwidth
    k = tl.arange(0, DEPTH)[None, :]
    for start in range(0, depth, DEPTH):
        left_block = tl.load(left[:, None] + k + start, k < depth - start, 0.0)
        right_block = tl.load(right[:, None] + k + start, k < depth - start, 0.0)
        total = tl.dot(left_block, right_block.T, total)
    return total
