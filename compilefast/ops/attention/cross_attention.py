"""y = softmax(scale * q k^T) v for each head, over a short context: q [B, L, H*D], k and v [B, S, H*D].

All keys fit on chip, as blocks of 64 and 16 for CLIP's 77, so the softmax takes one pass. Heads are
split in the same way: 80 channels are 64 + 16, and 160 are 128 + 32.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, fp8
from compilefast.ops.attention import projected_attention
from compilefast.ops.operands import as_rows, cdiv, next_power_of_2, vector_size
from compilefast.ops.primitives import await_inputs, to_e4m3
from compilefast.ops.toolchain import jit, tl

MAX_KEYS = 80
MAX_HEAD_SIZE = 160


class Tiles(NamedTuple):
    queries: int
    warps: int
    depth: int = 64  # The last two are for the projection.
    stages: int = 3


def choose_tiles(head_size: int, projected: bool) -> Tiles:
    if projected or head_size <= 80:
        return Tiles(queries=128, warps=8)
    return Tiles(queries=64, warps=4)


def fuses_projection(depth: int, head_size: int) -> bool:
    """Every head reads all of `x` again, which costs less than writing `q` only while `x` is narrow."""
    return depth <= 320 and head_size <= 64


@functools.cache
def split_head(head_size: int) -> tuple[int, int]:
    """Two block sizes that cover a head. The second is 0 where one will do."""
    whole = max(next_power_of_2(head_size), 16)
    rest = max(next_power_of_2(head_size - whole // 2), 16)
    return (whole // 2, rest) if whole > 64 and rest < whole // 2 else (whole, 0)


@jit
def load_block(
    rows: tl.tensor, inside: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    channel = START + tl.arange(0, SIZE)[None, :]
    return tl.load(rows + channel, inside & (channel < END), 0.0)


@jit
def store_block(
    rows: tl.tensor, inside: tl.tensor, block: tl.tensor, START: tl.constexpr, END: tl.constexpr
) -> None:
    channel = START + tl.arange(0, block.shape[1])[None, :]
    if rows.dtype.element_ty == tl.float8e4nv:
        block = to_e4m3(block)
    tl.store(rows + channel, block, inside & (channel < END))


@jit
def _project(
    x_rows: tl.tensor, inside: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
    HEAD: tl.constexpr, SIZE: tl.constexpr, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    channel = tl.arange(0, SIZE)[:, None]
    q = tl.zeros((x_rows.shape[0], SIZE), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        inputs = tl.load(x_rows + k, inside & (k < DEPTH), 0.0)
        weights = tl.load(weight + channel * weight_stride + k, (channel < HEAD) & (k < DEPTH), 0.0)
        q = tl.dot(inputs, weights.T, q)
    return q.to(weight.dtype.element_ty)


@jit
def _cross_attention_kernel(
    x: tl.tensor, x_stride: tl.int64, weight: tl.tensor, weight_stride: tl.int64,
    k: tl.tensor, k_stride: tl.int64, v: tl.tensor, v_stride: tl.int64, y: tl.tensor,
    queries: tl.int32, keys: tl.int32, heads: tl.int32, scale_log2: tl.float32,
    HEAD: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`x` holds the queries if DEPTH is 0, and otherwise what `weight` projects to them."""
    head, block = tl.program_id(0) % heads, tl.program_id(0) // heads
    blocks = tl.cdiv(queries, BLOCK_M)
    batch = (block // blocks).to(tl.int64)
    query = block % blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    inside = query < queries
    x_rows = x + (batch * queries + query) * x_stride * VECTOR
    y_rows = y + ((batch * queries + query) * heads + head) * HEAD
    early, late = tl.arange(0, 64), 64 + tl.arange(0, 16)
    has_early, has_late = early[:, None] < keys, late[:, None] < keys
    k_early = k + (batch * keys + early[:, None]) * k_stride * VECTOR + head * HEAD
    k_late = k + (batch * keys + late[:, None]) * k_stride * VECTOR + head * HEAD
    v_early = v + (batch * keys + early[:, None]) * v_stride * VECTOR + head * HEAD
    v_late = v + (batch * keys + late[:, None]) * v_stride * VECTOR + head * HEAD
    await_inputs(PDL)

    if DEPTH > 0:
        stride = weight_stride * VECTOR
        head_weight = weight + head.to(tl.int64) * HEAD * stride
        q = _project(x_rows, inside, head_weight, stride, HEAD, MAIN, DEPTH, BLOCK_K)
    else:
        q = load_block(x_rows + head * HEAD, inside, 0, MAIN, HEAD)
    # Everything is requested before the first product, so that the loads overlap.
    keys_early = load_block(k_early, has_early, 0, MAIN, HEAD)
    keys_late = load_block(k_late, has_late, 0, MAIN, HEAD)
    values_early = load_block(v_early, has_early, 0, MAIN, HEAD)
    values_late = load_block(v_late, has_late, 0, MAIN, HEAD)
    if REST > 0:
        q_rest = load_block(x_rows + head * HEAD, inside, MAIN, REST, HEAD)
        keys_early_rest = load_block(k_early, has_early, MAIN, REST, HEAD)
        keys_late_rest = load_block(k_late, has_late, MAIN, REST, HEAD)
        values_early_rest = load_block(v_early, has_early, MAIN, REST, HEAD)
        values_late_rest = load_block(v_late, has_late, MAIN, REST, HEAD)

    scores_early = tl.dot(q, keys_early.T)
    scores_late = tl.dot(q, keys_late.T)
    if REST > 0:
        scores_early = tl.dot(q_rest, keys_early_rest.T, scores_early)
        scores_late = tl.dot(q_rest, keys_late_rest.T, scores_late)
    # Scaled before the mask, so that no multiply-add takes a rounded peak from an unrounded score.
    scores_early = tl.where(early[None, :] < keys, scores_early * scale_log2, -float("inf"))
    scores_late = tl.where(late[None, :] < keys, scores_late * scale_log2, -float("inf"))
    peak = tl.maximum(tl.max(scores_early, 1), tl.max(scores_late, 1))[:, None]
    odds_early, odds_late = tl.exp2(scores_early - peak), tl.exp2(scores_late - peak)
    inverse = (1.0 / (tl.sum(odds_early, 1) + tl.sum(odds_late, 1)))[:, None]
    odds_early, odds_late = odds_early.to(q.dtype), odds_late.to(q.dtype)

    mixed = tl.dot(odds_late, values_late, tl.dot(odds_early, values_early))
    store_block(y_rows, inside, mixed * inverse, 0, HEAD)
    if REST > 0:
        mixed_rest = tl.dot(odds_late, values_late_rest, tl.dot(odds_early, values_early_rest))
        store_block(y_rows, inside, mixed_rest * inverse, MAIN, HEAD)


def cross_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
    if not _fits(q, None, k, v, heads) or q.shape[-1] != k.shape[-1]:
        return cross_attention_reference(q, k, v, heads, scale)
    return _launch(q, None, k, v, heads, scale)


def projected_cross_attention(
    x: Tensor, weight: Tensor, k: Tensor, v: Tensor, heads: int, scale: float
) -> Tensor:
    """`cross_attention` of q = linear(x, weight)."""
    if _fits(x, weight, k, v, heads):
        head_size = k.shape[-1] // heads
        if projected_attention.is_taken(x, head_size):
            return projected_attention.launch(x, weight, k, v, scale)
        if fuses_projection(x.shape[-1], head_size) and not split_head(head_size)[1]:
            return _launch(x, weight, k, v, heads, scale)
    return cross_attention(F.linear(x, weight), k, v, heads, scale)


def fp8_cross_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
    """`cross_attention` in e4m3. Each output is a weighted mean of `v`, which must be within e4m3's range."""
    if _fits(q, None, k, v, heads) and q.shape[-1] == k.shape[-1] and fp8.runs_kernel(q):
        return _launch(q, None, k, v, heads, scale, fp8.E4M3)
    return cross_attention_reference(q, k, v, heads, scale).clamp(-fp8.E4M3_MAX, fp8.E4M3_MAX).to(fp8.E4M3)


def cross_attention_reference(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
    # Fresh copies, because cuDNN's attention can return NaN for rows that are not aligned.
    dense = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (q, k, v))
    q, k, v = (tensor.unflatten(-1, (heads, -1)).transpose(1, 2) for tensor in dense)
    return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2).contiguous()


def _fits(x: Tensor, weight: Tensor | None, k: Tensor, v: Tensor, heads: int) -> bool:
    if x.ndim != 3 or k.ndim != 3:
        return False
    _, keys, width = k.shape
    context = (x.shape[0], keys, width)
    return (
        dispatch.runs_kernel(x, (weight, (width, x.shape[2])), (k, context), (v, context))
        and x.element_size() == 2  # The tensor cores would round fp32 operands.
        and 0 < keys <= MAX_KEYS
        and 0 < width <= MAX_HEAD_SIZE * heads
        and width % heads == 0
    )


def _launch(
    x: Tensor,
    weight: Tensor | None,
    k: Tensor,
    v: Tensor,
    heads: int,
    scale: float,
    dtype: torch.dtype | None = None,
) -> Tensor:
    batch, queries, depth = x.shape
    _, keys, width = k.shape
    head_size = width // heads
    main, rest = split_head(head_size)
    vector = vector_size(x, head_size, depth)
    tiles = choose_tiles(head_size, weight is not None)
    y = x.new_empty((batch, queries, width), dtype=dtype)
    unread = y if dtype is None else x.new_empty(1)
    dispatch.launch(
        _cross_attention_kernel, (batch * cdiv(queries, tiles.queries) * heads,), x.device,
        *(part for tensor in (x, weight, k, v) for part in as_rows(tensor, vector, unread)),
        y, queries, keys, heads, scale * math.log2(math.e),
        HEAD=head_size, MAIN=main, REST=rest, DEPTH=0 if weight is None else depth,
        BLOCK_M=tiles.queries, BLOCK_K=tiles.depth, VECTOR=vector,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return y
