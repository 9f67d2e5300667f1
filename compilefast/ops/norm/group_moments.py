"""The moments of a patch, in the form in which they go to other ranks: one record for each group.

measure_groups:  total = x + bias[C] + shift[N or 1, C] + residual, and its records [copies, N, groups, 4]
join_patches:    every rank's records [ranks, N, groups, 4] -> the whole map's moments [N, C, 1, 4]

At a stale step the moments are the previous step's, plus this patch's change since then. That holds for the
mean and for the mean square (DistriFusion, Li et al., 2024). Where it makes the variance negative, the
patch's own is taken. It is written in deviations, so that a large mean cancels nothing.
"""

from __future__ import annotations

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.norm.moments import STRIP, measure, runs_kernel
from compilefast.ops.norm.normalize import MERGE_RECORDS, merge_records, merged
from compilefast.ops.operands import next_power_of_2
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl


@jit
def _group_norm_pool_kernel(
    moments: tl.tensor, pooled: tl.tensor, records: tl.int32, copies: tl.int32,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    group, field = tl.program_id(0).to(tl.int64), tl.arange(0, 4)
    moments += group * records * 4
    await_inputs(PDL)
    count, mean, squares = merge_records(moments, moments, records, records, BLOCK)
    record = tl.where(field == 0, count, tl.where(field == 1, mean, squares))
    for copy in range(copies):
        tl.store(pooled + (group + copy * tl.num_programs(0)) * 4 + field, record)


@jit
def _fields(records: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(records, wanted, 0.0), tl.load(records + 1, wanted, 0.0), tl.load(records + 2, wanted, 0.0)


@jit
def _group_norm_join_kernel(
    received: tl.tensor, own: tl.tensor, moments: tl.tensor,
    ranks: tl.int32, rank: tl.int32, is_stale: tl.int32, group_size: tl.int32,
    RANKS: tl.constexpr, STRIP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    group, sender, field = tl.program_id(0).to(tl.int64), tl.arange(0, RANKS), tl.arange(0, 4)[None, :]
    await_inputs(PDL)
    own += group * 4
    own_count, own_mean, own_squares = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    counts, means, squares = _fields(received + (group + sender * tl.num_programs(0)) * 4, sender < ranks)
    is_fresh = (sender == rank) & (is_stale == 0)
    counts, means = tl.where(is_fresh, own_count, counts), tl.where(is_fresh, own_mean, means)
    squares = tl.where(is_fresh, own_squares, squares)
    count = tl.sum(counts)
    mean = tl.sum(counts * means) / count
    total = tl.sum(squares + counts * (means - mean) * (means - mean))
    if is_stale != 0:
        old_mean = tl.sum(tl.where(sender == rank, means, 0.0))
        old_squares = tl.sum(tl.where(sender == rank, squares, 0.0))
        change = own_mean - old_mean
        variance = total / count + (own_squares - old_squares) / own_count + 2 * change * (old_mean - mean)
        total = tl.where(variance < 0, own_squares / own_count, variance) * count
        mean += change
    record = tl.where(field == 0, count, tl.where(field == 1, mean, total))
    for start in range(0, group_size, STRIP):
        member = start + tl.arange(0, STRIP)[:, None]
        tl.store(moments + (group * group_size + member) * 4 + field, record, member < group_size)


def measure_groups(
    x: Tensor,
    groups: int,
    copies: int,
    bias: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (total, records). With nothing to add, `total` may be `x` itself."""
    total, moments = measure(x, bias, shift, residual)
    by_group = moments.reshape(len(total), groups, -1, 4)
    if not runs_kernel(total):
        return total, pool_reference(by_group, copies)
    pooled = moments.new_empty((copies, len(total), groups, 4))
    dispatch.launch(
        _group_norm_pool_kernel, (len(total) * groups,), x.device,
        by_group.contiguous(), pooled, by_group.shape[2], copies, BLOCK=MERGE_RECORDS,
    )  # fmt: skip
    return total, pooled


def join_patches(received: Tensor, own: Tensor, rank: int, is_stale: bool, channels: int) -> Tensor:
    """`own` is this patch's records now. Each channel gets its group's moments."""
    ranks, images, groups, _ = received.shape
    if received.dtype != torch.float32 or not dispatch.runs_kernel(received, (own, received.shape[1:])):
        return join_patches_reference(received, own, rank, is_stale, channels)
    moments = received.new_empty((images, channels, 1, 4))
    dispatch.launch(
        _group_norm_join_kernel, (images * groups,), received.device,
        received.contiguous(), own.contiguous(), moments, ranks, rank, int(is_stale), channels // groups,
        RANKS=next_power_of_2(ranks), STRIP=STRIP, num_warps=1,
    )  # fmt: skip
    return moments


def join_patches_reference(received: Tensor, own: Tensor, rank: int, is_stale: bool, channels: int) -> Tensor:
    records = received if is_stale else torch.cat([received[:rank], own[None], received[rank + 1 :]])
    count, mean, total = merged(records.movedim(0, 2)).unbind(-1)
    if is_stale:
        own_count, own_mean, own_squares, _ = own.unbind(-1)
        _, old_mean, old_squares, _ = received[rank].unbind(-1)
        change = own_mean - old_mean
        variance = total / count + (own_squares - old_squares) / own_count + 2 * change * (old_mean - mean)
        mean, total = mean + change, torch.where(variance < 0, own_squares / own_count, variance) * count
    by_group = torch.stack([count, mean, total, total], -1)[:, :, None, None]
    return by_group.expand(-1, -1, channels // own.shape[1], -1, -1).flatten(1, 2).contiguous()


def pool_reference(records: Tensor, copies: int) -> Tensor:
    """[..., parts, 4] -> [copies, ..., 4]"""
    fields = merged(records)
    return torch.stack([torch.cat([fields, fields[..., 2:]], -1)] * copies)
