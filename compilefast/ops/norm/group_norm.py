"""GroupNorm over [N, *, C], with the additions before it and the SiLU after it.

group_norm:       y = norm(x + pre_bias[C] + shift[N or 1, C])
skip_group_norm:  total = cat(x + pre_bias[C] + residual, tail);  y = norm(total)
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.linear.bias_residual import bias_residual_reference
from compilefast.ops.norm.group_norm_kernel import group_norm_kernel
from compilefast.ops.operands import as_dense, as_rows, cdiv, flags, next_power_of_2, vector_size

MAX_IMAGES = 65535  # CUDA's limit on a grid's last dimension.
MAX_IMAGE_VECTORS = 2**31 - 2**20  # Offsets within one image have 32 bits.
MAX_LANES = 1024
MAX_SLAB_GROUPS = 16


class Tiles(NamedTuple):
    slab_bytes: int  # A slab is widened to at least this, where the groups allow.
    warps: int
    unroll: int  # Vectors that a lane loads at a time.
    residents: int  # Programs to a multiprocessor. The grid is one wave of them.
    one_launch_vectors: int  # A slab of up to this many vectors an image is left to one program.


def choose_tiles(group_size: int) -> Tiles:
    if group_size & (group_size - 1) == 0:  # The VAE's: large maps, read in whole cache lines.
        return Tiles(slab_bytes=128, warps=8, unroll=4, residents=2, one_launch_vectors=2048)
    return Tiles(slab_bytes=64, warps=8, unroll=4, residents=2, one_launch_vectors=2048)


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    pre_bias: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    outputs = _launch(x, weight, bias, groups, eps, silu, pre_bias, shift, None, None, keep_total=False)
    return (
        outputs[0] if outputs else group_norm_reference(x, weight, bias, groups, eps, silu, pre_bias, shift)
    )


def skip_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    pre_bias: Tensor | None = None,
    residual: Tensor | None = None,
    tail: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (y, total)."""
    if outputs := _launch(
        x, weight, bias, groups, eps, silu, pre_bias, None, residual, tail, keep_total=True
    ):
        return outputs
    total = bias_residual_reference(x, pre_bias, residual)
    if tail is not None:
        total = torch.cat([total, tail], -1).contiguous()
    return group_norm_reference(total, weight, bias, groups, eps, silu), total


def group_norm_reference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    pre_bias: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    if pre_bias is not None:
        x = x + pre_bias
    if shift is not None:
        x = x + shift.reshape(shift.shape[0], *[1] * (x.ndim - 2), x.shape[-1])
    # PyTorch's channels-last kernel for the CPU loses a large mean's variance; the contiguous one does not.
    y = F.group_norm(x.movedim(-1, 1).contiguous(), groups, weight, bias, eps)
    return (F.silu(y) if silu else y).movedim(1, -1).contiguous()


@functools.cache
def _slab_groups(groups: int, group_size: int, vector: int, min_channels: int) -> tuple[int, int]:
    """Groups in a slab, and a bound on how many of them one vector touches."""
    count = vector // math.gcd(vector, group_size)
    while count * group_size < min_channels and groups % (2 * count) == 0 and count < MAX_SLAB_GROUPS:
        count *= 2
    starts = range(0, math.lcm(group_size, vector), vector)
    span = max((start + vector - 1) // group_size - start // group_size + 1 for start in starts)
    return count, min(max(span, 2), count)  # 2 in place of 1 lets more widths share a compilation.


def _pixels_per_chunk(pixels: int, slab_vectors: int, lanes: int, most_chunks: int, tiles: Tiles) -> int:
    if pixels * slab_vectors <= tiles.one_launch_vectors:
        return pixels
    # A lane merges one chunk's moments. A tile costs the same however full it is, so chunks are whole tiles.
    tile_pixels = tiles.unroll * (lanes // slab_vectors)
    return min(cdiv(pixels, min(max(most_chunks, 1), lanes) * tile_pixels) * tile_pixels, pixels)


def _launch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    pre_bias: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    tail: Tensor | None,
    keep_total: bool,
) -> tuple[Tensor, Tensor] | None:
    """(y, total), or None if the kernel declines. Without `keep_total`, the second means nothing."""
    if x.ndim < 2:
        return None
    images, head, positions = x.shape[0], x.shape[-1], x.shape[:-1]
    channels = head if tail is None else head + tail.shape[-1]
    shared_shift = shift is not None and shift.shape[:1] == (1,)
    if not dispatch.runs_kernel(
        x, (weight, (channels,)), (bias, (channels,)), (pre_bias, (head,)), (residual, x.shape),
        (shift, (1 if shared_shift else images, head)), (tail, (*positions, channels - head)),
    ):  # fmt: skip
        return None
    pixels = x.numel() // (images * head)
    if groups < 1 or channels % groups or images > MAX_IMAGES:
        return None

    group_size = channels // groups
    vector = vector_size(x, head, channels)
    tiles = choose_tiles(group_size)
    slab_groups, span = _slab_groups(groups, group_size, vector, tiles.slab_bytes // x.element_size())
    slabs, slab_vectors = groups // slab_groups, slab_groups * group_size // vector
    lanes = max(32 * tiles.warps, next_power_of_2(slab_vectors))
    if lanes > MAX_LANES:
        return None
    step = lanes // slab_vectors
    programs = dispatch.card(x.device).multiprocessors * tiles.residents
    chunk_pixels = _pixels_per_chunk(pixels, slab_vectors, lanes, programs // (images * slabs), tiles)
    chunks = cdiv(pixels, chunk_pixels)
    last_tile = chunk_pixels - 1 - (chunk_pixels - 1) % (tiles.unroll * step)

    y = x.new_empty((*positions, channels))
    total = torch.empty_like(y) if keep_total else y
    partials = x.new_empty((images, slabs, 2, chunks, slab_groups), dtype=torch.float32)
    shift_rows, shift_stride = as_rows(shift, vector, y)
    row_vectors = channels // vector
    maps = (*as_rows(x, vector, y), *as_rows(residual, vector, y), *as_rows(tail, vector, y))
    if pixels * max(row_vectors, maps[1], maps[3], maps[5]) > MAX_IMAGE_VECTORS:
        return None
    sources = (
        *maps, shift_rows, 0 if shared_shift else shift_stride, as_dense(pre_bias, y), total, head // vector,
        *flags(residual is not None, shift is not None, pre_bias is not None, keep_total),
    )  # fmt: skip
    common = (
        as_dense(weight, y), as_dense(bias, y), y, partials,
        pixels, chunk_pixels, last_tile, step, slab_vectors, group_size, float(eps),
        *flags(weight is not None, bias is not None, silu),
    )  # fmt: skip
    run = functools.partial(
        dispatch.launch, group_norm_kernel, (slabs, chunks, images), x.device,
        GROUPS=slab_groups, SPAN=span, LANES=lanes, UNROLL=tiles.unroll, VECTOR=vector,
        num_warps=lanes // 32, maxnreg=min(max(65536 // (lanes * tiles.residents) // 8 * 8, 64), 255),
    )  # fmt: skip
    run(*sources, *flags(True, chunks == 1), *common)
    if chunks > 1:
        if keep_total:  # What is left is a plain norm of `total`.
            sources = (total, row_vectors, y, 0, y, 0, y, 0, y, y, row_vectors, 0, 0, 0, 0)
        run(*sources, *flags(False, True), *common)
    return y, total
