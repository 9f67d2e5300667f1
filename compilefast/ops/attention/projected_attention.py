"""`projected_cross_attention` of a wide `x` on Hopper, by a Gluon kernel whose programs fill whole waves."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, trials
from compilefast.ops.attention.projected_attention_kernel import projected_cross_attention_kernel
from compilefast.ops.operands import as_tma_operand, cdiv, swizzled_blocks

HEAD_SIZE = BLOCK_QUERIES = STEP = 64
GROUPS = 3
STAGES = 4
MIN_DEPTH = 6 * STEP  # Below this, the plain kernel's programs hide each other's softmax.


def choose_pieces(pairs: int, blocks: int, multiprocessors: int) -> int:
    """For each pair of an image's heads: as many as fit the waves that the fewest would take."""
    waves = cdiv(pairs * cdiv(blocks, GROUPS), multiprocessors)
    return min(waves * multiprocessors // pairs, blocks)


def is_taken(x: Tensor, head_size: int) -> bool:
    return (
        head_size == HEAD_SIZE
        and x.shape[-1] >= MIN_DEPTH
        and x.shape[-1] % 8 == 0  # Rows are moved in whole 16-byte units.
        and trials.admits(dispatch.GluonKernel.CROSS_ATTENTION, x.device, trial, x.dtype)
    )


def trial(device: torch.device, dtype: torch.dtype) -> Iterator[trials.Outcome]:
    """Pieces of each size, an odd head, and a last block and a last step that are not full."""
    x, weight, k, v = trials.random_operands((1, 300, 392), (192, 392), (1, 77, 192), (1, 77, 192))
    operands = [operand.to(dtype) for operand in (x, weight / 20, k, v)]
    x, weight, k, v = (operand.double() for operand in operands)
    q, k, v = (part.unflatten(-1, (3, -1)).transpose(1, 2) for part in (F.linear(x, weight), k, v))
    expected = F.scaled_dot_product_attention(q, k, v, scale=0.125).transpose(1, 2).flatten(2)
    x, weight, k, v = (operand.to(device) for operand in operands)
    for multiprocessors in (trials.MULTIPROCESSORS, 10):
        yield trials.Outcome(launch(x, weight, k, v, 0.125, multiprocessors), expected)


def launch(
    x: Tensor, weight: Tensor, k: Tensor, v: Tensor, scale: float, multiprocessors: int | None = None
) -> Tensor:
    images, queries, depth = x.shape
    pairs, blocks = cdiv(len(weight), 2 * HEAD_SIZE), cdiv(queries, BLOCK_QUERIES)
    pieces = choose_pieces(images * pairs, blocks, multiprocessors or dispatch.card(x.device).multiprocessors)
    y = x.new_empty((images, queries, len(weight)))
    x, weight, k, v = map(as_tma_operand, (x, weight, k, v))
    boxes = [(x, [1, BLOCK_QUERIES]), (weight, [2 * HEAD_SIZE]), (y, [1, BLOCK_QUERIES])]
    boxes += [(context, [1, keys]) for context in (k, v) for keys in (64, 16)]
    dispatch.launch(
        projected_cross_attention_kernel, (images * pieces * pairs,), x.device,
        *(swizzled_blocks(tensor, tensor.shape, tensor.stride(), [*rows, STEP]) for tensor, rows in boxes),
        pairs, blocks, pieces, cdiv(depth, STEP), k.shape[1], scale * math.log2(math.e),
        STAGES=STAGES, num_warps=4, maxnreg=128,
    )  # fmt: skip
    return y
