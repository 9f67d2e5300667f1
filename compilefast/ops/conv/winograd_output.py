"""The last step of `winograd_conv.py`. With the outputs in registers, it does `measure`'s work too."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.conv.winograd_conv import DOUBLED, column_of, tile_count, widened
from compilefast.ops.norm import moments
from compilefast.ops.norm.moments import STRIP, store_moments
from compilefast.ops.operands import aligned_or, as_aligned, cdiv, flags, vector_size
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl

CHUNK_TILES = 16


@jit
def _mix_products(m: tl.tensor, TERMS: tl.constexpr) -> tuple[tl.tensor, ...]:
    return (m[0] + m[1], m[1] - m[2]) if TERMS == 3 else (m[0] + m[1] + m[2], m[1] - m[2] - m[3])


@jit
def _by_pixel(blocks: tl.tensor) -> tl.tensor:
    """Four of [tiles, C] -> [4 * tiles, C]"""
    joined = tl.join(tl.join(blocks[0], blocks[1]), tl.join(blocks[2], blocks[3]))
    return joined.permute(0, 2, 3, 1).reshape(4 * joined.shape[0], joined.shape[1])


@jit
def _winograd_conv_output_kernel(
    products: tl.tensor, bias: tl.tensor, residual: tl.tensor, shift: tl.tensor, shift_stride: tl.int32,
    y: tl.tensor, records: tl.tensor, height: tl.int32, width: tl.int32, row_vectors: tl.int32,
    has_bias: tl.int32, has_shift: tl.int32, has_residual: tl.int32,
    TERMS: tl.constexpr, TILES: tl.constexpr, STRIP: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    channels, image, across = row_vectors * VECTOR, tl.program_id(1).to(tl.int64), tl.cdiv(width, 2)
    strips, tiles = tl.cdiv(channels, STRIP), tl.cdiv(height, 2) * across
    chunk, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    tile, channel = chunk * TILES + tl.arange(0, TILES)[:, None], strip * STRIP + tl.arange(0, STRIP)[None, :]
    top, left = tile // across * 2, tile % across * 2
    source = products + (image * tiles + tile) * channels + channel
    term_size = tl.num_programs(1).to(tl.int64) * tiles * channels
    corner = ((image * height + top) * width + left) * channels + channel
    await_inputs(PDL)
    offset = tl.load(bias + channel, (channel < channels) & (has_bias != 0), 0.0).to(tl.float32)
    shifts = shift + image * shift_stride * 8 + channel
    offset += tl.load(shifts, (channel < channels) & (has_shift != 0), 0.0)
    counted = ()  # type: tuple[tl.tensor, ...]
    extras = ()  # type: tuple[tl.tensor, ...]
    for pixel in tl.static_range(4):
        counted += ((top + pixel // 2 < height) & (left + pixel % 2 < width),)
        wanted = counted[pixel] & (channel < channels) & (has_residual != 0)
        extras += (tl.load(residual + corner + (pixel // 2 * width + pixel % 2) * channels, wanted, 0.0),)
    rows = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(TERMS):
        parts = ()  # type: tuple[tl.tensor, ...]
        for j in tl.static_range(TERMS):
            part = tl.load(source + (i * TERMS + j) * term_size, counted[0] & (channel < channels))
            parts += (part.to(tl.float32),)
        rows += (_mix_products(parts, TERMS),)

    values = ()  # type: tuple[tl.tensor, ...]
    for pixel in tl.static_range(4):
        mixed = _mix_products(column_of(rows, pixel % 2, TERMS), TERMS)[pixel // 2]
        values += ((mixed * 4.0 + offset + extras[pixel]).to(y.dtype.element_ty),)
        target = y + corner + (pixel // 2 * width + pixel % 2) * channels
        tl.store(target, values[pixel], counted[pixel] & (channel < channels))
    column, mask = strip * STRIP + tl.arange(0, STRIP), _by_pixel(counted)
    record = (image * channels + column) * tl.cdiv(tiles, TILES) + chunk
    count = _pixels_before(tl.minimum((chunk + 1) * TILES, tiles), height, width)
    count -= _pixels_before(chunk * TILES, height, width)
    store_moments(records, record, column < channels, _by_pixel(values), mask, count, 0)


@jit
def _pixels_before(tile: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    across = tl.cdiv(width, 2)
    top = tl.minimum(tile // across * 2, height)
    return top * width + tl.minimum(height - top, 2) * (tile % across * 2)


def winograd_output(products: Tensor, images: int, height: int, width: int) -> Tensor:
    """[terms^2, tiles, O] -> [N, H, W, O]."""
    return measured_winograd_output(products, images, height, width)[0]


def measured_winograd_output(
    products: Tensor,
    images: int,
    height: int,
    width: int,
    bias: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """measure(winograd_output(...), bias, shift, residual)"""
    terms, tiles, channels = math.isqrt(len(products)), tile_count(1, height, width), products.shape[-1]
    shape = (images, height, width, channels)
    if not (
        dispatch.runs_kernel(
            products, (products, (terms**2, images * tiles, channels)), (bias, (channels,)),
            moments.shift_operand(shift, images, channels), (residual, shape),
        )
        and (shift is None or channels % 8 == 0)
        and images <= moments.MAX_IMAGES
        and height * width * channels <= moments.MAX_IMAGE_ELEMENTS
    ):  # fmt: skip
        y = winograd_output_reference(products, images, height, width)
        return moments.measure_reference(y, bias, shift, residual)
    vector, chunks = vector_size(products, channels), cdiv(tiles, CHUNK_TILES)
    y = products.new_empty(shape)
    records = y.new_empty((images, channels, chunks, 4), dtype=torch.float32)
    dispatch.launch(
        _winograd_conv_output_kernel, (chunks * cdiv(channels, STRIP), images), y.device,
        as_aligned(products), *aligned_or(y, bias, residual), *moments.as_shift_rows(shift, y),
        y, records, height, width, channels // vector,
        *flags(bias is not None, shift is not None, residual is not None),
        TERMS=terms, TILES=CHUNK_TILES, STRIP=STRIP, VECTOR=vector,
    )  # fmt: skip
    return y, records


def winograd_output_reference(products: Tensor, images: int, height: int, width: int) -> Tensor:
    def mix(m: Tensor, dim: int) -> Tensor:
        pair = [m[0] + m[1], m[1] - m[2]] if len(m) == DOUBLED else [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]
        return torch.stack(pair, dim).flatten(dim - 1, dim)

    terms = math.isqrt(len(products))
    tiled = widened(products).reshape(terms, terms, images, cdiv(height, 2), cdiv(width, 2), -1)
    return (mix(mix(tiled, -3), -2)[:, :height, :width] * 4).to(products.dtype).contiguous()
