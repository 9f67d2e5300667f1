"""`self_attention` for so few queries that no multiprocessor gets a second block of them.

Its time is then all latency, and a small plain kernel starts sooner than one that sets up warpgroups and TMA.
"""

from __future__ import annotations

import math

from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import as_rows, cdiv
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl

HEAD_SIZE = 64
MAX_KEYS = 256
BLOCK_QUERIES, BLOCK_KEYS = 64, 128


@jit
def _short_self_attention_kernel(
    q: tl.tensor, q_stride: tl.int64, k: tl.tensor, k_stride: tl.int64, v: tl.tensor, v_stride: tl.int64,
    y: tl.tensor, queries: tl.int32, keys: tl.int32, heads: tl.int32, scale_log2: tl.float32,
    HEAD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    block, blocks = tl.program_id(0) // heads, tl.cdiv(queries, BLOCK_M)
    image = (block // blocks).to(tl.int64)
    query = block % blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.program_id(0) % heads * HEAD + tl.arange(0, HEAD)[None, :]
    await_inputs(PDL)
    asked = tl.load(q + (image * queries + query) * q_stride * 8 + channel, query < queries, 0.0)
    peak, total = tl.full((BLOCK_M,), -float("inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    mixed = tl.zeros((BLOCK_M, HEAD), tl.float32)
    for start in range(0, keys, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        row, counts = image * keys + key[:, None], key[:, None] < keys
        scores = tl.dot(asked, tl.load(k + row * k_stride * 8 + channel, counts, 0.0).T)
        values = tl.load(v + row * v_stride * 8 + channel, counts, 0.0)
        scores = tl.where(key[None, :] < keys, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        # Scaled after the subtraction, so that the best key's odds are exactly 1 however large its score.
        odds, shrink = tl.exp2((scores - higher[:, None]) * scale_log2), tl.exp2((peak - higher) * scale_log2)
        peak, total = higher, total * shrink + tl.sum(odds, 1)
        mixed = tl.dot(odds.to(asked.dtype), values, mixed * shrink[:, None])
    tl.store(y + (image * queries + query) * heads * HEAD + channel, mixed / total[:, None], query < queries)


def is_faster(heads: int, queries: int, keys: int, multiprocessors: int) -> bool:
    return keys <= MAX_KEYS and heads * cdiv(queries, BLOCK_QUERIES) <= multiprocessors


def launch(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
    """`scale` is positive."""
    images, queries, _ = q.shape
    y = q.new_empty(q.shape)
    dispatch.launch(
        _short_self_attention_kernel, (images * cdiv(queries, BLOCK_QUERIES) * heads,), q.device,
        *as_rows(q, 8, y), *as_rows(k, 8, y), *as_rows(v, 8, y), y,
        queries, k.shape[1], heads, scale * math.log2(math.e),
        HEAD=HEAD_SIZE, BLOCK_M=BLOCK_QUERIES, BLOCK_N=BLOCK_KEYS, num_warps=4, num_stages=3,
    )  # fmt: skip
    return y
