"""Moments of a map [N, *, C], which whatever writes the map leaves for the GroupNorms that read it.

They are records [N, C, chunks, 4] of (count, mean, sum of squared deviations, unused), in fp32 or wider.
Each covers one chunk of a channel's pixels. How pixels fall into chunks is the producer's choice.

measure:  total = x + bias[C] + shift[N or 1, C] + residual, and its moments
"""

from __future__ import annotations

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.linear.bias_residual import bias_residual_reference
from compilefast.ops.operands import aligned_or, as_aligned, as_rows, cdiv, flags
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl

STRIP = 64  # Channels to a program: one cache line a pixel.
CHUNK_PIXELS = 128
MAX_IMAGES = 65535  # CUDA's limit on a grid's last dimension.
MAX_IMAGE_ELEMENTS = 2**30  # Offsets within two images have 32 bits.


@jit
def store_moments(
    moments: tl.tensor, record: tl.tensor, wanted: tl.tensor, values: tl.tensor, counted: tl.tensor,
    count: tl.tensor, AXIS: tl.constexpr,
) -> None:  # fmt: skip
    """Pixels lie along AXIS, and `count` of them are `counted`. `record` has the other axes."""
    values, count = values.to(tl.float32), count.to(tl.float32)
    mean = tl.sum(tl.where(counted, values, 0.0), AXIS) / count
    deviation = tl.where(counted, values - tl.expand_dims(mean, AXIS), 0.0)
    squares = tl.sum(deviation * deviation, AXIS)
    field = tl.arange(0, 4)
    fields = tl.where(field == 1, tl.expand_dims(mean, -1), tl.expand_dims(squares, -1))
    addresses = moments + tl.expand_dims(record, -1) * 4 + field
    tl.store(addresses, tl.where(field == 0, count, fields), tl.expand_dims(wanted, -1))


@jit
def _group_norm_measure_kernel(
    x: tl.tensor, bias: tl.tensor, residual: tl.tensor, shift: tl.tensor, shift_stride: tl.int32,
    total: tl.tensor, moments: tl.tensor, pixels: tl.int32, row_vectors: tl.int32,
    has_bias: tl.int32, has_shift: tl.int32, has_residual: tl.int32,
    PIXELS: tl.constexpr, STRIP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    channels, image = row_vectors * 8, tl.program_id(1).to(tl.int64)
    strips = tl.cdiv(channels, STRIP)
    chunk, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    count = tl.minimum(pixels - chunk * PIXELS, PIXELS)
    pixel, channel = tl.arange(0, PIXELS)[:, None], strip * STRIP + tl.arange(0, STRIP)[None, :]
    start, offsets = (image * pixels + chunk * PIXELS) * channels, pixel * channels + channel
    inside = (pixel < count) & (channel < channels)
    await_inputs(PDL)
    values = tl.load(x + start + offsets, inside)
    if has_bias + has_shift + has_residual != 0:
        extra = tl.load(residual + start + offsets, inside & (has_residual != 0), 0.0)
        offset = tl.load(bias + channel, (channel < channels) & (has_bias != 0), 0.0).to(tl.float32)
        shifts = shift + image * shift_stride * 8 + channel
        offset += tl.load(shifts, (channel < channels) & (has_shift != 0), 0.0)
        values = (values + offset + extra).to(values.dtype)
        tl.store(total + start + offsets, values, inside)
    column = strip * STRIP + tl.arange(0, STRIP)
    record = (image * channels + column) * tl.cdiv(pixels, PIXELS) + chunk
    store_moments(moments, record, column < channels, values, pixel < count, count, 0)


def measure(
    x: Tensor, bias: Tensor | None = None, shift: Tensor | None = None, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (total, moments). With nothing to add, `total` may be `x` itself."""
    channels = x.shape[-1]
    if not runs_kernel(x, (bias, (channels,)), (residual, x.shape), shift_operand(shift, len(x), channels)):
        return measure_reference(x, bias, shift, residual)
    images, pixels = len(x), x.shape[1:-1].numel()
    chunks = cdiv(pixels, CHUNK_PIXELS)
    x = as_aligned(x)
    present = flags(bias is not None, shift is not None, residual is not None)
    total = x.new_empty(x.shape) if any(present) else x
    moments = x.new_empty((images, channels, chunks, 4), dtype=torch.float32)
    dispatch.launch(
        _group_norm_measure_kernel, (chunks * cdiv(channels, STRIP), images), x.device,
        x, *aligned_or(x, bias, residual), *as_shift_rows(shift, x),
        total, moments, pixels, channels // 8, *present, PIXELS=CHUNK_PIXELS, STRIP=STRIP,
    )  # fmt: skip
    return total, moments


def measure_reference(
    x: Tensor, bias: Tensor | None = None, shift: Tensor | None = None, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = bias_residual_reference(x, bias, residual)
    if shift is not None:
        total = total + shift.reshape(len(shift), *[1] * (x.ndim - 2), x.shape[-1])
    wide = total.flatten(1, -2).to(torch.promote_types(total.dtype, torch.float32))
    mean = wide.mean(1)
    squares = (wide - mean[:, None]).square().sum(1)
    return total, torch.stack([torch.full_like(mean, wide.shape[1]), mean, squares, squares], -1)[:, :, None]


def runs_kernel(x: Tensor, *operands: tuple[Tensor | None, tuple[int, ...]]) -> bool:
    """As `dispatch.runs_kernel`, for the kernels that write or read the moments of the map `x`."""
    return (
        dispatch.runs_kernel(x, *operands)
        and x.element_size() == 2
        and x.shape[-1] % 8 == 0
        and len(x) <= MAX_IMAGES
        and x.shape[1:].numel() <= MAX_IMAGE_ELEMENTS
    )


def shift_operand(shift: Tensor | None, images: int, channels: int) -> tuple[Tensor | None, tuple[int, ...]]:
    return shift, (1 if shift is not None and shift.shape[:1] == (1,) else images, channels)


def as_shift_rows(shift: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    rows, stride = as_rows(shift, 8, stand_in)
    return rows, 0 if rows.shape[0] == 1 else stride
