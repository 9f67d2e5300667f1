"""y = GroupNorm(cat(head, tail)), and SiLU, from the two maps' moments: one pass, and no concatenation.

A small launch merges each group's moments into a scale and an intercept a channel. The next applies them.
On a small map, one launch does both.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, fp8
from compilefast.ops.norm import moments
from compilefast.ops.norm.moments import STRIP
from compilefast.ops.operands import as_aligned, cdiv
from compilefast.ops.primitives import await_inputs, prefetch, silu, to_e4m3
from compilefast.ops.toolchain import jit, tl

MAX_GROUP_SIZE = 256
MERGE_RECORDS = 1024
BLOCK_PIXELS = 64
# Up to here a launch costs more than reading by groups, and merging each group several times.
MAX_SMALL_ELEMENTS = 1_400_000
SMALL_RECORDS = 512
BLOCK_QUADS = 1024


@jit
def merge_records(
    head: tl.tensor, tail: tl.tensor, head_records: tl.tensor, records: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Count, mean and squares of all `records`. By Chan's formula, so a large mean cancels nothing."""
    count = tl.zeros((BLOCK,), tl.float32)
    mean = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, records, BLOCK):
        index = start + tl.arange(0, BLOCK)[:, None]
        addresses = tl.where(index < head_records, head, tail) + index * 4 + tl.arange(0, 4)[None, :]
        record = tl.load(tl.multiple_of(addresses, [16, 16]), index < records, 0.0)
        evens, odds = record.reshape(BLOCK, 2, 2).split()
        part_count, part_squares = evens.split()
        gap, share = odds.split()[0] - mean, part_count / tl.maximum(count + part_count, 1.0)
        squares += part_squares + count * share * gap * gap
        mean += share * gap
        count += part_count
    size = tl.sum(count)
    center = tl.sum(count * mean) / size
    return size, center, tl.sum(squares + count * (mean - center) * (mean - center))


@jit
def _records_of(
    head: tl.tensor, tail: tl.tensor, image: tl.tensor, first: tl.tensor, group_size: tl.tensor,
    channels: tl.tensor, head_channels: tl.tensor, head_chunks: tl.tensor, tail_chunks: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """For `merge_records`. A group's records are one run of the head's, then one of the tail's."""
    in_head = tl.minimum(tl.maximum(head_channels - first, 0), group_size)
    head_records = in_head * head_chunks
    records = head_records + (group_size - in_head) * tail_chunks
    head += (image * head_channels + first) * head_chunks * 4
    tail_first = image * (channels - head_channels) + first + in_head - head_channels
    tail += (tail_first * tail_chunks - head_records) * 4
    return head, tail, head_records, records


@jit
def _group_norm_merge_kernel(
    head: tl.tensor, tail: tl.tensor, weight: tl.tensor, bias: tl.tensor, table: tl.tensor,
    head_channels: tl.int32, head_chunks: tl.int32, tail_chunks: tl.int32, group_size: tl.int32,
    eps: tl.float32, BLOCK: tl.constexpr, MAX_GROUP_SIZE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    group, image = tl.program_id(0), tl.program_id(1).to(tl.int64)
    channels, first = tl.num_programs(0) * group_size, group * group_size
    head, tail, head_records, records = _records_of(
        head, tail, image, first, group_size, channels, head_channels, head_chunks, tail_chunks
    )
    if group + image == 0:
        prefetch(weight, channels, 1)
        prefetch(bias, channels, 1)
    await_inputs(PDL)
    member = tl.arange(0, MAX_GROUP_SIZE)
    channel, mine = first + member, member < group_size
    gain, intercept = tl.load(weight + channel, mine), tl.load(bias + channel, mine)

    size, center, squares = merge_records(head, tail, head_records, records, BLOCK)
    scale = gain * tl.rsqrt(squares / size + eps)
    tl.store(table + 2 * image * channels + channel, scale, mine)
    tl.store(table + (2 * image + 1) * channels + channel, intercept - center * scale, mine)


@jit
def _group_norm_apply_kernel(
    head: tl.tensor, tail: tl.tensor, table: tl.tensor, unit: tl.tensor, y: tl.tensor,
    pixels: tl.int32, head_vectors: tl.int32, tail_vectors: tl.int32, has_silu: tl.int32,
    PIXELS: tl.constexpr, STRIP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    image, channels = tl.program_id(1).to(tl.int64), (head_vectors + tail_vectors) * 8
    head_strips = tl.cdiv(head_vectors * 8, STRIP)
    strips = head_strips + tl.cdiv(tail_vectors * 8, STRIP)
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # What was written last is likeliest to be cached.
    first_pixel, strip = block // strips * PIXELS, block % strips
    in_head = strip < head_strips
    width = tl.where(in_head, head_vectors, tail_vectors) * 8
    column = tl.where(in_head, strip, strip - head_strips) * STRIP + tl.arange(0, STRIP)[None, :]
    channel = tl.where(in_head, 0, head_vectors) * 8 + column
    row, pixel = image * pixels + first_pixel, tl.arange(0, PIXELS)[:, None]
    inside = (pixel < pixels - first_pixel) & (column < width)
    source = tl.where(in_head, head, tail) + row * width + (pixel * width + column)
    await_inputs(PDL)
    values = tl.load(tl.multiple_of(source, [16, 16]), inside)
    scale = tl.load(table + 2 * image * channels + channel, column < width)
    normal = values * scale + tl.load(table + (2 * image + 1) * channels + channel, column < width)
    if has_silu != 0:
        normal = silu(normal)
    if unit is not None:
        normal = to_e4m3(normal * (1.0 / tl.load(unit)))
    tl.store(y + row * channels + (pixel * channels + channel), normal, inside)


@jit
def _group_norm_apply_by_groups_kernel(
    head: tl.tensor, tail: tl.tensor, head_moments: tl.tensor, tail_moments: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, y: tl.tensor,
    pixels: tl.int32, groups: tl.int32, group_quads: tl.int32, head_quads: tl.int32,
    head_chunks: tl.int32, tail_chunks: tl.int32, eps: tl.float32, has_silu: tl.int32,
    QUADS: tl.constexpr, RECORDS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program merges one group's moments, and applies them to some of its *quads* of four channels."""
    image, group, block = tl.program_id(1), tl.program_id(0) % groups, tl.program_id(0) // groups
    quads = groups * group_quads
    head_moments, tail_moments, head_records, records = _records_of(
        head_moments, tail_moments, image.to(tl.int64), group * group_quads * 4, group_quads * 4,
        quads * 4, head_quads * 4, head_chunks, tail_chunks,
    )  # fmt: skip
    index, lane = block * QUADS + tl.arange(0, QUADS)[:, None], tl.arange(0, 4)[None, :]
    pixel, quad = index // group_quads, group * group_quads + index % group_quads
    row, inside, in_head = image * pixels + pixel, pixel < pixels, quad < head_quads
    place = tl.where(in_head, row * head_quads + quad, row * (quads - head_quads) + quad - head_quads)
    source = tl.where(in_head, head, tail) + (place * 4 + lane)
    if tl.program_id(0) + image == 0:
        prefetch(weight, quads * 4, 1)
        prefetch(bias, quads * 4, 1)
    await_inputs(PDL)
    values = tl.load(tl.multiple_of(source, [8, 8]), inside)
    gain, intercept = tl.load(weight + quad * 4 + lane), tl.load(bias + quad * 4 + lane)
    size, center, squares = merge_records(head_moments, tail_moments, head_records, records, RECORDS)
    normal = (values - center) * tl.rsqrt(squares / size + eps) * gain + intercept
    if has_silu != 0:
        normal = silu(normal)
    tl.store(y + (row * quads + quad) * 4 + lane, normal, inside)


def normalize(
    head: Tensor,
    head_moments: Tensor,
    tail: Tensor | None,
    tail_moments: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    silu: bool,
    unit: Tensor | None = None,
) -> Tensor:
    """Given a `unit`, an fp32 scalar, the result is y / unit in e4m3."""
    positions, head_channels, channels = head.shape[:-1], head.shape[-1], len(weight)
    tail_shape = (*positions, channels - head_channels)
    if not (
        moments.runs_kernel(head, (weight, (channels,)), (bias, (channels,)), (tail, tail_shape))
        and (tail is not None or channels == head_channels)
        and channels % 8 == 0
        and channels % groups == 0
        and channels // groups <= MAX_GROUP_SIZE
    ):
        return normalize_reference(
            head, head_moments, tail, tail_moments, weight, bias, groups, eps, silu, unit
        )
    images, pixels, group_size = len(head), positions[1:].numel(), channels // groups
    y = head.new_empty((*positions, channels), dtype=head.dtype if unit is None else fp8.E4M3)
    head, weight, bias = map(as_aligned, (head, weight, bias))
    tail = head if tail is None else as_aligned(tail)
    tail_moments = head_moments if tail_moments is None else tail_moments
    chunks = head_moments.shape[2], tail_moments.shape[2]
    is_small = y.numel() <= MAX_SMALL_ELEMENTS and group_size * max(chunks) <= 2 * SMALL_RECORDS
    if unit is None and group_size % 4 == 0 and (is_small or dispatch.is_precompiling()):
        blocks = cdiv(pixels * group_size // 4, BLOCK_QUADS)
        dispatch.launch(
            _group_norm_apply_by_groups_kernel, (blocks * groups, images), head.device,
            head, tail, head_moments, tail_moments, weight, bias, y,
            pixels, groups, group_size // 4, head_channels // 4, *chunks, float(eps), int(silu),
            QUADS=BLOCK_QUADS, RECORDS=SMALL_RECORDS, num_warps=8,
        )  # fmt: skip
        if not dispatch.is_precompiling():  # Another size may take either way.
            return y
    table = head.new_empty((images, 2, channels), dtype=torch.float32)
    dispatch.launch(
        _group_norm_merge_kernel, (groups, images), head.device,
        head_moments, tail_moments, weight, bias, table, head_channels, *chunks, group_size, float(eps),
        BLOCK=MERGE_RECORDS, MAX_GROUP_SIZE=MAX_GROUP_SIZE,
    )  # fmt: skip
    strips = cdiv(head_channels, STRIP) + cdiv(tail_shape[-1], STRIP)
    dispatch.launch(
        _group_norm_apply_kernel, (cdiv(pixels, BLOCK_PIXELS) * strips, images), head.device,
        head, tail, table, unit, y, pixels, head_channels // 8, tail_shape[-1] // 8, int(silu),
        PIXELS=BLOCK_PIXELS, STRIP=STRIP,
    )  # fmt: skip
    return y


def e4m3_unit(weight: Tensor, bias: Tensor, group_elements: int) -> Tensor:
    """A unit in which no output of the norm overflows e4m3.

    None of n values lies more than sqrt(n) deviations from their mean, and SiLU only shrinks a value.
    """
    bound = torch.add(bias.float().abs(), weight.abs(), alpha=group_elements**0.5).amax()
    return bound.clamp_min(1e-20) / fp8.E4M3_MAX


def normalize_reference(
    head: Tensor,
    head_moments: Tensor,
    tail: Tensor | None,
    tail_moments: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    silu: bool,
    unit: Tensor | None = None,
) -> Tensor:
    by_channel = torch.cat([merged(part) for part in (head_moments, tail_moments) if part is not None], 1)
    by_group = merged(by_channel.unflatten(1, (groups, -1)))
    count, mean, squares = by_group.repeat_interleave(len(weight) // groups, 1)[:, None].unbind(-1)
    x = head if tail is None else torch.cat([head, tail], -1)
    y = (x.flatten(1, -2) - mean) * ((squares / count + eps).rsqrt() * weight) + bias
    y = (F.silu(y) if silu else y).reshape(x.shape)
    return (y.to(x.dtype) if unit is None else (y / unit).to(fp8.E4M3)).contiguous()


def merged(records: Tensor) -> Tensor:
    """[..., parts, 3 or 4] -> [..., 3]"""
    counts, means, squares = records.unbind(-1)[:3]
    count = counts.sum(-1)
    mean = (counts * means).sum(-1) / count
    return torch.stack([count, mean, (squares + counts * (means - mean[..., None]).square()).sum(-1)], -1)
