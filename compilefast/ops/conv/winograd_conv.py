"""A 3x3 convolution as 16 matrix products over 2x2 tiles of pixels, at 4/9 of the arithmetic.

This is Winograd's F(2x2, 3x3). Along each axis, taps (a, b, c) and pixels (p, q, r, s) give two outputs:

    m = (a, (a + b + c) / 2, (a - b + c) / 2, c) * (p - r, q + r, r - q, q - s)
    y = (m0 + m1 + m2, m1 - m2 - m3)

On a map that was doubled by repeating its pixels, q = r. That leaves 9 products, read from the small map:

    m = (a, a + b + c, c) * (p - q, q, q - s)
    y = (m0 + m1, m1 - m2)

`terms` is the length of m, so 4 or 3. Mixed pixels are kept at a quarter, so that they cannot overflow.
The last step, from m to y, is in `winograd_output.py`.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.conv.taps import fits, launch_by_filters, load_taps
from compilefast.ops.operands import cdiv, vector_size
from compilefast.ops.primitives import await_inputs, vector_block
from compilefast.ops.toolchain import jit, tl

PLAIN, DOUBLED = 4, 3  # the values of `terms`
MAX_TILES = 2**30
BLOCK_VECTORS = 128


@jit
def _mix_taps(t: tl.tensor, TERMS: tl.constexpr) -> tuple[tl.tensor, ...]:
    if TERMS == 3:
        mixed = (t[0], t[0] + t[1] + t[2], t[2])  # type: tuple[tl.tensor, ...]
    else:
        mixed = (t[0], (t[0] + t[1] + t[2]) * 0.5, (t[0] - t[1] + t[2]) * 0.5, t[2])
    return mixed


@jit
def _mix_pixels(p: tl.tensor, TERMS: tl.constexpr) -> tuple[tl.tensor, ...]:
    if TERMS == 3:
        mixed = (p[0] - p[1], p[1], p[1] - p[2])  # type: tuple[tl.tensor, ...]
    else:
        mixed = (p[0] - p[2], p[1] + p[2], p[2] - p[1], p[1] - p[3])
    return mixed


@jit
def column_of(rows: tl.tensor, J: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    column = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(SIZE):
        column += (rows[i][J],)
    return column


@jit
def _corner(
    tile: tl.tensor, height: tl.tensor, width: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The row and column of a tile's first pixel, and that pixel's number in the batch."""
    across, down = tl.cdiv(width, STEP), tl.cdiv(height, STEP)
    line, left = tile.to(tl.int32) // across, tile.to(tl.int32) % across * STEP
    top = line % down * STEP
    return top, left, ((line // down).to(tl.int64) * height + top) * width + left


@jit
def _winograd_conv_weights_kernel(
    w: tl.tensor, output_stride: tl.int64, row_stride: tl.int64, column_stride: tl.int64,
    input_stride: tl.int64, mixed: tl.tensor, outputs: tl.int64, inputs: tl.int32,
    TERMS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    output, channel = vector_block(tl.program_id(0), inputs, BLOCK)
    inside = output < outputs
    await_inputs(PDL)
    taps = load_taps(w + output * output_stride + channel * input_stride, row_stride, column_stride, inside)
    rows = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(3):
        row = taps[3 * i].to(tl.float32), taps[3 * i + 1].to(tl.float32), taps[3 * i + 2].to(tl.float32)
        rows += (_mix_taps(row, TERMS),)
    for j in tl.static_range(TERMS):
        values = _mix_taps(column_of(rows, j, 3), TERMS)
        for i in tl.static_range(TERMS):
            tl.store(mixed + ((i * TERMS + j) * outputs + output) * inputs + channel, values[i], inside)


@jit
def _winograd_conv_input_kernel(
    x: tl.tensor, mixed: tl.tensor, tiles: tl.int64, height: tl.int32, width: tl.int32, row_vectors: tl.int32,
    TERMS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    tile, column = vector_block(tl.program_id(0), row_vectors, BLOCK)
    channel = column * VECTOR + tl.arange(0, VECTOR)[None, :]
    top, left, corner = _corner(tile, height, width, TERMS - 2)
    inside = tile < tiles
    await_inputs(PDL)
    rows = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(-1, TERMS - 1):
        on_row = inside & (top + i >= 0) & (top + i < height)
        pixels = ()  # type: tuple[tl.tensor, ...]
        for j in tl.static_range(-1, TERMS - 1):
            source = x + (corner + (i * width + j)) * row_vectors * VECTOR + channel
            pixels += (tl.load(source, on_row & (left + j >= 0) & (left + j < width), 0.0).to(tl.float32),)
        rows += (_mix_pixels(pixels, TERMS),)
    for j in tl.static_range(TERMS):
        values = _mix_pixels(column_of(rows, j, TERMS), TERMS)
        for i in tl.static_range(TERMS):
            target = mixed + ((i * TERMS + j) * tiles + tile) * row_vectors * VECTOR + channel
            tl.store(target, values[i] * 0.25, inside)


def tile_count(images: int, height: int, width: int, step: int = 2) -> int:
    return images * cdiv(height, step) * cdiv(width, step)


def winograd_weights(w: Tensor, terms: int, *, out: Tensor | None = None) -> Tensor:
    """[O, 3, 3, I] -> [terms^2, O, I]. `out` has to be contiguous."""
    mixed = w.new_empty((terms**2, w.shape[0], w.shape[3])) if out is None else out
    if not fits(w):
        return mixed.copy_(winograd_weights_reference(w, terms))
    return launch_by_filters(_winograd_conv_weights_kernel, w, mixed, TERMS=terms)


def winograd_input(x: Tensor, terms: int) -> Tensor:
    """[N, H, W, I] -> [terms^2, tiles, I], with zeros around each image."""
    images, height, width, channels = x.shape
    tiles = tile_count(images, height, width, terms - 2)
    if not dispatch.runs_kernel(x) or tiles > MAX_TILES:
        return winograd_input_reference(x, terms)
    mixed, vector = x.new_empty((terms**2, tiles, channels)), vector_size(x, channels)
    dispatch.launch(
        _winograd_conv_input_kernel, (cdiv(tiles * channels, BLOCK_VECTORS * vector),), x.device,
        x.contiguous(), mixed, tiles, height, width, channels // vector,
        TERMS=terms, BLOCK=BLOCK_VECTORS, VECTOR=vector, num_warps=BLOCK_VECTORS // 32,
    )  # fmt: skip
    return mixed


def winograd_weights_reference(w: Tensor, terms: int) -> Tensor:
    def mix(taps: Tensor) -> Tensor:
        a, b, c = taps.unbind(-2)
        return torch.stack(
            [a, a + b + c, c] if terms == DOUBLED else [a, (a + b + c) / 2, (a - b + c) / 2, c]
        )

    return mix(mix(widened(w))).flatten(0, 1).to(w.dtype).contiguous()


def winograd_input_reference(x: Tensor, terms: int) -> Tensor:
    def mix(pixels: Tensor, dim: int) -> Tensor:
        p, q, *_, s = window = pixels.unfold(dim, terms, terms - 2).unbind(-1)
        r = window[-2]
        return torch.stack([p - q, q, q - s] if terms == DOUBLED else [p - r, q + r, r - q, q - s])

    padded = F.pad(widened(x) / 4, (0, 0, 1, terms - 2, 1, terms - 2))
    return mix(mix(padded, -2), -3).reshape(terms**2, -1, x.shape[-1]).to(x.dtype).contiguous()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
