"""y = softmax(scale * q k^T + mask) v for each head, over a prompt that is padded to a few hundred keys.

q is [B, L, H*D], k and v are [B, S, H*D], and the mask is additive, [B, 1, 1, S]. The kernel stops at the
last key that can count. Models mask with finite numbers such as -10000, which a score could make up for, so
that is judged by a bound: no score exceeds the product of the query's length and the key's.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.attention.cross_attention import load_block, split_head, store_block
from compilefast.ops.attention.self_attention import self_attention_reference
from compilefast.ops.operands import as_aligned, as_rows, cdiv
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl

MAX_KEYS = 512
MAX_HEAD_SIZE = 80


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# With one stage and 64 keys, the ptxas of Triton 3.6 compiles it wrongly.
TILES = Tiles(queries=64, keys=32, warps=4, stages=2)


@jit
def _keys_that_count(
    mask: tl.tensor, lengths: tl.tensor, keys: tl.tensor, longest: tl.tensor, MAX_KEYS: tl.constexpr
) -> tl.tensor:
    """Later keys have odds below e^-120, which is 0 in fp32, for queries up to the `longest` scaled one."""
    key = tl.arange(0, MAX_KEYS)
    bias = tl.load(mask + key, key < keys, -float("inf")).to(tl.float32)
    reach = 1.01 * longest * tl.load(lengths + key, key < keys, 0.0).to(tl.float32)  # They were rounded.
    is_negligible = bias + reach < tl.max(bias - reach) - 120.0
    return tl.max(tl.where(is_negligible | (key >= keys), 0, key + 1))


@jit
def _padded_cross_attention_kernel(
    q: tl.tensor, q_stride: tl.int64, k: tl.tensor, k_stride: tl.int64, v: tl.tensor, v_stride: tl.int64,
    mask: tl.tensor, mask_stride: tl.int64, lengths: tl.tensor, y: tl.tensor,
    queries: tl.int32, keys: tl.int32, heads: tl.int32, scale: tl.float32,
    HEAD: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, MAX_KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    LOG2_E: tl.constexpr = 1.4426950408889634
    head, block = tl.program_id(0) % heads, tl.program_id(0) // heads
    blocks = tl.cdiv(queries, BLOCK_M)
    batch = (block // blocks).to(tl.int64)
    query = block % blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    inside = query < queries
    q_rows = q + (batch * queries + query) * q_stride * 8 + head * HEAD
    mask += batch * mask_stride
    await_inputs(PDL)

    q_main = load_block(q_rows, inside, 0, MAIN, HEAD)
    squares = tl.sum(q_main.to(tl.float32) * q_main.to(tl.float32), 1)
    mixed = tl.zeros((BLOCK_M, MAIN), tl.float32)
    if REST > 0:
        q_rest = load_block(q_rows, inside, MAIN, REST, HEAD)
        squares += tl.sum(q_rest.to(tl.float32) * q_rest.to(tl.float32), 1)
        mixed_rest = tl.zeros((BLOCK_M, REST), tl.float32)
    longest = tl.sqrt(tl.max(squares)) * tl.abs(scale)
    stop = _keys_that_count(mask, lengths + (batch * heads + head) * keys, keys, longest, MAX_KEYS)

    # The peak starts at the lowest finite number, so that a block which is all -inf makes no NaN.
    peak, total = tl.full((BLOCK_M,), -3.4028234663852886e38, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, stop, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        counts = key[:, None] < stop
        k_rows = k + (batch * keys + key[:, None]) * k_stride * 8 + head * HEAD
        v_rows = v + (batch * keys + key[:, None]) * v_stride * 8 + head * HEAD
        bias = tl.load(mask + key, key < stop, -float("inf")).to(tl.float32)
        scores = tl.dot(q_main, load_block(k_rows, counts, 0, MAIN, HEAD).T)
        if REST > 0:
            scores = tl.dot(q_rest, load_block(k_rows, counts, MAIN, REST, HEAD).T, scores)
        scores = scores * scale + bias[None, :]
        higher = tl.maximum(peak, tl.max(scores, 1))
        odds, shrink = tl.exp2((scores - higher[:, None]) * LOG2_E), tl.exp2((peak - higher) * LOG2_E)
        peak, total = higher, total * shrink + tl.sum(odds, 1)
        odds = odds.to(q_main.dtype)
        mixed = tl.dot(odds, load_block(v_rows, counts, 0, MAIN, HEAD), mixed * shrink[:, None])
        if REST > 0:
            values = load_block(v_rows, counts, MAIN, REST, HEAD)
            mixed_rest = tl.dot(odds, values, mixed_rest * shrink[:, None])

    # The best key's odds are 1. With no key at all the result is 0, as PyTorch's is.
    inverse = (1.0 / tl.maximum(total, 1.0))[:, None]
    y_rows = y + ((batch * queries + query) * heads + head) * HEAD
    store_block(y_rows, inside, mixed * inverse, 0, HEAD)
    if REST > 0:
        store_block(y_rows, inside, mixed_rest * inverse, MAIN, HEAD)


def key_lengths(k: Tensor, heads: int) -> Tensor:
    """[B, H, S]. It is an op of its own so that it can leave the step, with the keys."""
    return torch.linalg.vector_norm(k.unflatten(-1, (heads, -1)), dim=-1).transpose(1, 2).contiguous()


def padded_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, lengths: Tensor, heads: int, scale: float
) -> Tensor:
    if not _fits(q, k, v, mask, lengths, heads):
        return padded_attention_reference(q, k, v, mask, heads, scale)
    batch, queries, width = q.shape
    main, rest = split_head(width // heads)
    y = q.new_empty(q.shape)
    if mask.stride(-1) != 1 or mask.data_ptr() % 16:
        mask = as_aligned(mask)
    dispatch.launch(
        _padded_cross_attention_kernel, (batch * cdiv(queries, TILES.queries) * heads,), q.device,
        *as_rows(q, 8, y), *as_rows(k, 8, y), *as_rows(v, 8, y), mask, mask.stride(0) if len(mask) > 1 else 0,
        as_aligned(lengths), y, queries, k.shape[1], heads, float(scale),
        HEAD=width // heads, MAIN=main, REST=rest, MAX_KEYS=MAX_KEYS,
        BLOCK_M=TILES.queries, BLOCK_N=TILES.keys, num_warps=TILES.warps, num_stages=TILES.stages,
    )  # fmt: skip
    return y


def padded_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, heads: int, scale: float
) -> Tensor:
    if mask.data_ptr() % 16:  # cuDNN would fault
        mask = as_aligned(mask)
    return self_attention_reference(q, k, v, heads, scale, mask)


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, lengths: Tensor, heads: int) -> bool:
    (batch, _, width), keys = q.shape, k.shape[1]
    context, masks = (batch, keys, width), (batch if len(mask) > 1 else 1, 1, 1, keys)
    return (
        dispatch.runs_kernel(q, (k, context), (v, context), (mask, masks), (lengths, (batch, heads, keys)))
        and q.element_size() == 2
        and 0 < keys <= MAX_KEYS
        and width <= MAX_HEAD_SIZE * heads
        and width % (8 * heads) == 0
    )
