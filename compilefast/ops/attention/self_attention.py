"""y = softmax(scale * q k^T) v for each head: q is [B, L, H*D], and k and v are [B, S, H*D].

L and S differ where a rank attends with its share of the queries.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, trials
from compilefast.ops.attention import short_attention
from compilefast.ops.attention.self_attention_kernel import self_attention_kernel
from compilefast.ops.operands import as_rows, as_tma_operand, cdiv, swizzled_blocks
from compilefast.ops.primitives import await_inputs, vector_block
from compilefast.ops.toolchain import GluonDescriptor, jit, tl

BLOCK_QUERIES = 64
VERDICTS = 256  # The programs that compare a batch's halves.
BLOCK_VECTORS = 512


class Tiles(NamedTuple):
    groups: int  # The warpgroups that attend. Three have 160 registers a thread, and two have 232.
    keys: int
    query_stages: int
    key_stages: int
    value_stages: int


# By head size. Two warpgroups could take 80 too, but that would be one more kernel for SD1.5 to compile.
TILES = {
    40: Tiles(3, 128, 2, 4, 4),
    64: Tiles(3, 128, 2, 4, 4),
    72: Tiles(3, 128, 2, 3, 3),
    128: Tiles(2, 128, 1, 2, 3),
}
# For heads of 128: the time that cuDNN takes for a wave of 128 queries, where ours takes 1. It has a slower
# kernel for rows that its tiles do not divide.
LIBRARY_WAVE = 1.0
LIBRARY_RAGGED_WAVE = 1.1
LONE_BLOCK = 0.75  # The time of a piece in which one of two warpgroups sits out.


def choose_pieces(heads: int, queries: int, groups: int, multiprocessors: int) -> int:
    """Full pieces are the cheapest by the block. A last wave is filled by cutting smaller ones."""
    blocks = cdiv(queries, BLOCK_QUERIES)
    waves = cdiv(heads * cdiv(blocks, groups), multiprocessors)
    return min(waves * multiprocessors, heads * blocks)


def library_is_faster(heads: int, queries: int, keys: int, head_size: int, multiprocessors: int) -> bool:
    """cuDNN's tiles of 128 queries may fit the waves better.

    For heads of 64 they take three quarters of a piece's time, which decides only on long rows that they
    divide.
    """
    is_ragged = queries % 128 or keys % 128
    if head_size == 128:
        pairs, lone = divmod(cdiv(heads * cdiv(queries, BLOCK_QUERIES), multiprocessors), 2)
        wave = LIBRARY_RAGGED_WAVE if is_ragged else LIBRARY_WAVE
        return wave * cdiv(heads * cdiv(queries, 128), multiprocessors) <= pairs + LONE_BLOCK * lone
    if head_size != 64 or keys < 4096 or is_ragged:
        return False
    ours, theirs = (cdiv(heads * cdiv(queries, rows), multiprocessors) for rows in (3 * BLOCK_QUERIES, 128))
    return 3 * theirs < 4 * ours


@jit
def _differs(
    x: tl.tensor, stride: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor
) -> tl.tensor:  # fmt: skip
    addresses = x + (row * stride + column) * 8 + tl.arange(0, 8)[None, :]
    first, second = (
        tl.load(addresses, row < rows, 0.0),
        tl.load(addresses + rows * stride * 8, row < rows, 0.0),
    )
    return first.to(tl.uint16, bitcast=True) ^ second.to(tl.uint16, bitcast=True)


@jit
def _compare_halves_kernel(
    q: tl.tensor, q_stride: tl.int64, k: tl.tensor, k_stride: tl.int64, v: tl.tensor, v_stride: tl.int64,
    differences: tl.tensor, rows: tl.int64, row_vectors: tl.int32, blocks: tl.int32,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each program writes 0 if its share of the first `rows` has the same bits as that of the next `rows`."""
    bits = tl.zeros((BLOCK, 8), tl.uint16)
    await_inputs(PDL)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        row, column = vector_block(tl.cast(block, tl.int32), row_vectors, BLOCK)
        bits |= _differs(q, q_stride, row, column, rows)
        bits |= _differs(k, k_stride, row, column, rows)
        bits |= _differs(v, v_stride, row, column, rows)
    tl.store(differences + tl.program_id(0), tl.max(bits).to(tl.float32))


def self_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
    if _fits(q, k, v, heads, scale):
        images, queries, width = q.shape
        multiprocessors = dispatch.card(q.device).multiprocessors
        if width // heads == short_attention.HEAD_SIZE:
            if dispatch.is_precompiling():
                short_attention.launch(q, k, v, heads, scale)
            elif short_attention.is_faster(images * heads, queries, k.shape[1], multiprocessors):
                return short_attention.launch(q, k, v, heads, scale)
        loses = library_is_faster(images * heads, queries, k.shape[1], width // heads, multiprocessors)
        if not loses or dispatch.is_precompiling():
            return _launch(q, k, v, heads, scale, None)
    return self_attention_reference(q, k, v, heads, scale)


def guided_self_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
    """`self_attention`, with half the work when the GPU finds that the halves of the batch are equal."""
    if k.shape != q.shape or not _fits(q, k, v, heads, scale):
        return self_attention(q, k, v, heads, scale)
    has_halves = len(q) % 2 == 0 or dispatch.is_precompiling()
    return _launch(q, k, v, heads, scale, compare_halves(q, k, v) if has_halves else None)


def self_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, mask: Tensor | None = None
) -> Tensor:
    # cuDNN's attention can return NaN for rows that are not aligned.
    q, k, v = (as_tma_operand(tensor).unflatten(-1, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(2).contiguous()


def compare_halves(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A vector that is all zeros if, and only if, the halves of each have the same bits."""
    images, tokens, width = q.shape
    rows, row_vectors = images // 2 * tokens, width // 8
    differences = q.new_empty(VERDICTS, dtype=torch.float32)
    dispatch.launch(
        _compare_halves_kernel, (VERDICTS,), q.device,
        *as_rows(q, 8, q), *as_rows(k, 8, q), *as_rows(v, 8, q),
        differences, rows, row_vectors, cdiv(rows * row_vectors, BLOCK_VECTORS),
        BLOCK=BLOCK_VECTORS, num_warps=8,
    )  # fmt: skip
    return differences


def _fits(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> bool:
    if q.ndim != 3 or k.ndim != 3 or not k.numel():
        return False
    context = len(q), k.shape[1], q.shape[2]
    return (
        dispatch.runs_kernel(q, (k, context), (v, context))
        and q.element_size() == 2
        and q.shape[2] / heads in TILES
        and 2**-90 < scale < 2**90  # The peak is taken before the scale, and `_scaling` must fit fp32.
        and trials.admits(dispatch.GluonKernel.SELF_ATTENTION, q.device, trial, q.dtype, q.shape[2] // heads)
    )


def trial(device: torch.device, dtype: torch.dtype, head_size: int) -> Iterator[trials.Outcome]:
    """Enough keys to go round the slots, a last block that is not full, one half for both, few queries."""
    heads, scale = 2, head_size**-0.5
    operands = [x.to(dtype) for x in trials.random_operands(*[(2, 650, heads * head_size)] * 3)]
    q, k, v = (x.double() for x in operands)
    expected = self_attention_reference(q, k, v, heads, scale)
    q, k, v = (x.to(device) for x in operands)
    no_differences = q.new_zeros(VERDICTS, dtype=torch.float32)
    for differences, images in ((None, [0, 1]), (no_differences, [0, 0])):
        found = _launch(q, k, v, heads, scale, differences, trials.MULTIPROCESSORS)
        yield trials.Outcome(found, expected[images])
    yield trials.Outcome(
        _launch(q[:, :70], k, v, heads, scale, None, trials.MULTIPROCESSORS), expected[:, :70]
    )


def _scaling(scale: float) -> tuple[float, float, float]:
    """The scores' factor, the limit on a row's highest score, and the factor for rows beyond that limit.

    A key's odds are 2^(score * factor - peak), in one multiply-add. The peak is a rounded product, so the
    best key's odds are not 1, but 2 to the rounding error. Below a peak of 2^28 that is within 2^-8 to 2^8,
    which 16 bits hold. Beyond it the next power of two serves as the factor, and makes the peak exact.
    That changes no result: there, any lower fp32 score has odds below 2^-16 by either factor.
    """
    factor = scale * math.log2(math.e)
    return factor, 2**28 / factor, 2.0 ** math.ceil(math.log2(factor))


def by_heads(x: Tensor, heads: int, rows: int, channels: int) -> GluonDescriptor:
    (images, tokens, width), (image, token, channel) = x.shape, x.stride()
    shape, strides = (
        (images, heads, tokens, width // heads),
        (image, width // heads * channel, token, channel),
    )
    return swizzled_blocks(x, shape, strides, [1, 1, rows, channels])


def _launch(
    q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, differences: Tensor | None,
    multiprocessors: int | None = None,
) -> Tensor:  # fmt: skip
    images, queries, width = q.shape
    head_size = width // heads
    tiles = TILES[head_size]
    multiprocessors = multiprocessors or dispatch.card(q.device).multiprocessors
    pieces = choose_pieces(images * heads, queries, tiles.groups, multiprocessors)
    main = 128 if head_size == 128 else 64
    y = q.new_empty(q.shape)
    q, k, v = map(as_tma_operand, (q, k, v))
    blocks = (q, BLOCK_QUERIES), (k, tiles.keys), (v, tiles.keys), (y, BLOCK_QUERIES)
    dispatch.launch(
        self_attention_kernel, (min(pieces, multiprocessors),), q.device,
        *(by_heads(x, heads, rows, main) for x, rows in blocks),
        *(by_heads(x, heads, rows, 16) if head_size > main else None for x, rows in blocks),
        y.view(torch.float32) if differences is None else differences, int(differences is not None),
        images, heads, k.shape[1], pieces,
        choose_pieces(images // 2 * heads, queries, tiles.groups, multiprocessors), *_scaling(scale), queries,
        HEAD=head_size, GROUPS=tiles.groups, Q_STAGES=tiles.query_stages, K_STAGES=tiles.key_stages,
        V_STAGES=tiles.value_stages, VERDICTS=VERDICTS,
        num_warps=4, maxnreg=128 if tiles.groups == 3 else 168,
    )  # fmt: skip
    return y
