"""y = softmax(scales[h] * q k^T) v for each head h, with q, k, v and y in e4m3, all [B, L, H * 64].

Each output is a weighted mean of `v`, so it is within e4m3's range, and in the units of `v`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from compilefast.ops import dispatch, fp8, trials
from compilefast.ops.attention.self_attention import (
    BLOCK_QUERIES,
    VERDICTS,
    by_heads,
    choose_pieces,
    compare_halves,
    self_attention_reference,
)
from compilefast.ops.fp8.attention_kernel import fp8_attention_kernel
from compilefast.ops.fp8.quantize import saturated
from compilefast.ops.operands import as_tma_operand

HEAD_SIZE = 64
BLOCK_KEYS = 128


class Tiles(NamedTuple):
    groups: int  # The warpgroups that attend,
    registers: int  # and the registers of their threads.
    stages: int
    lead: int


TILES = Tiles(3, 152, 8, 2)


def fp8_self_attention(q: Tensor, k: Tensor, v: Tensor, scales: Tensor, is_guided: bool = False) -> Tensor:
    """If it `is_guided` and the GPU finds that the halves of the batch are equal, it does half the work."""
    if not _fits(q, k, v, scales):
        return fp8_self_attention_reference(q, k, v, scales)
    q, k, v = map(as_tma_operand, (q, k, v))
    differences = None
    if is_guided and (len(q) % 2 == 0 or dispatch.is_precompiling()):
        differences = compare_halves(*(x.view(torch.float16) for x in (q, k, v)))
    return _launch(q, k, v, scales, differences, dispatch.card(q.device).multiprocessors)


def fp8_self_attention_reference(q: Tensor, k: Tensor, v: Tensor, scales: Tensor) -> Tensor:
    q, k, v = (x.to(scales.dtype) for x in (q, k, v))
    q = (q.unflatten(-1, (len(scales), -1)) * scales[:, None]).flatten(-2)
    return saturated(self_attention_reference(q, k, v, len(scales), 1.0))


def _fits(q: Tensor, k: Tensor, v: Tensor, scales: Tensor) -> bool:
    return (
        dispatch.runs_kernel(scales)
        and scales.dtype is torch.float32
        and q.ndim == 3
        and q.numel() > 0
        and q.shape[2] == HEAD_SIZE * len(scales)
        and all((x.shape, x.dtype, x.device) == (q.shape, fp8.E4M3, scales.device) for x in (q, k, v))
        and trials.admits(dispatch.GluonKernel.SELF_ATTENTION, q.device, trial, fp8.E4M3)
    )


def trial(device: torch.device, dtype: torch.dtype) -> Iterator[trials.Outcome]:
    """Enough keys to go round the slots, a last block that is not full, and one half for both."""
    q, k, v = (x.to(dtype) for x in trials.random_operands(*[(2, 330, 2 * HEAD_SIZE)] * 3))
    scales = torch.tensor([0.1, 0.3], device="cpu", dtype=torch.float32)
    expected = fp8_self_attention_reference(q, k, v, scales).double()
    q, k, v, scales = (x.to(device) for x in (q, k, v, scales))
    for differences, images in ((None, [0, 1]), (scales.new_zeros(VERDICTS), [0, 0])):
        found = _launch(q, k, v, scales, differences, trials.MULTIPROCESSORS)
        yield trials.Outcome(found.float(), expected[images], tolerance=0.15)  # Both are rounded to e4m3.


def _launch(
    q: Tensor, k: Tensor, v: Tensor, scales: Tensor, differences: Tensor | None, multiprocessors: int
) -> Tensor:
    (images, tokens, _), heads = q.shape, len(scales)
    pieces, pieces_of_half = (
        choose_pieces(count * heads, tokens, TILES.groups, multiprocessors) for count in (images, images // 2)
    )
    y, scales = q.new_empty(q.shape), scales.contiguous()
    dispatch.launch(
        fp8_attention_kernel, (min(pieces, multiprocessors),), q.device,
        by_heads(q, heads, BLOCK_QUERIES, HEAD_SIZE), by_heads(k, heads, BLOCK_KEYS, HEAD_SIZE),
        by_heads(v.view(torch.float16), heads, BLOCK_KEYS, HEAD_SIZE // 2),
        by_heads(y, heads, BLOCK_QUERIES, HEAD_SIZE), scales,
        scales if differences is None else differences, int(differences is not None),
        images, heads, tokens, tokens, pieces, pieces_of_half,
        GROUPS=TILES.groups, REGISTERS=TILES.registers, STAGES=TILES.stages, LEAD=TILES.lead,
        VERDICTS=VERDICTS, num_warps=4, maxnreg=512 // (1 + TILES.groups) // 8 * 8,
    )  # fmt: skip
    return y
