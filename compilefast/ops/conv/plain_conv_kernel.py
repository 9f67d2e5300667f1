"""The convolution's kernel in plain Triton. `plain_conv.py` launches it.

A tile is a run of one image's pixels, in reading order, by some output channels. A step multiplies a slice of
one tap's weights by those pixels, moved by that tap. What falls outside the map is masked.
"""

from __future__ import annotations

from compilefast.ops.norm.moments import store_moments
from compilefast.ops.plain_gemm import add_product, banded_tile
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl


@jit
def _neighbours(pixel: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Bit 3 * i + j tells whether the map has a pixel i - 1 lines below this one, and j - 1 to its right."""
    top, left = pixel // width, pixel % width
    line = tl.where(left > 0, 1, 0) | 2 | tl.where(left < width - 1, 4, 0)
    return line * (tl.where(top > 0, 1, 0) | 8 | tl.where(top < height - 1, 64, 0))


@jit
def _window_product(
    x_rows: tl.tensor, neighbours: tl.tensor, weight_rows: tl.tensor, inputs: tl.tensor, width: tl.tensor,
    taps: tl.tensor, phase: tl.tensor, STEP_BYTES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One loop over all taps, since Triton would drain its pipeline at the end of an inner one."""
    DEPTH: tl.constexpr = 8 * STEP_BYTES // x_rows.dtype.element_ty.primitive_bitwidth
    k = tl.arange(0, DEPTH)[None, :]
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    tap_steps, tap, tap_step = tl.cdiv(inputs, DEPTH), 0, 0
    for _ in range(taps * taps * tap_steps):
        tap_row = tap * tl.where(taps == 3, 11, 16) >> 5  # tap // taps
        down, right, start = phase // 2 + tap_row, phase % 2 + tap - tap_row * taps, tap_step * DEPTH
        exists, left_over = neighbours[:, None] & (1 << 3 * down + right) != 0, k < inputs - start
        moved = ((down - 1) * width + right - 1).to(tl.int64) * inputs + start
        pixels = tl.load(x_rows[:, None] + k + moved, exists & left_over, 0.0)
        weights = tl.load(weight_rows[:, None] + k + (tap * inputs + start), left_over, 0.0)
        total = tl.dot(pixels, weights.T, total)
        is_last = tap_step == tap_steps - 1
        tap, tap_step = tap + is_last.to(tl.int32), tl.where(is_last, 0, tap_step + 1)
    return total


@jit
def plain_conv_kernel(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, head: tl.tensor, tail: tl.tensor, shortcut: tl.tensor,
    bias: tl.tensor, residual: tl.tensor, shift: tl.tensor, shift_stride: tl.int32,
    y: tl.tensor, moments: tl.tensor, images: tl.int32, height: tl.int32, width: tl.int32, zoom: tl.int32,
    input_units: tl.int32, head_vectors: tl.int32, tail_vectors: tl.int32, output_vectors: tl.int32,
    has_shift: tl.int32, has_residual: tl.int32,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, STEP_BYTES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A unit of the inputs is 16 bytes."""
    inputs = input_units * (128 // x.dtype.element_ty.primitive_bitwidth)
    outputs, pixels, phases, taps = output_vectors * 8, height * width, zoom * zoom, 4 - zoom
    runs = tl.cdiv(pixels, PIXELS)
    row_tile, column_tile = banded_tile(images * runs, phases * tl.cdiv(outputs, CHANNELS))
    image, run, phase = (row_tile // runs).to(tl.int64), row_tile % runs, column_tile % phases
    pixel = run * PIXELS + tl.arange(0, PIXELS)
    channel = column_tile // phases * CHANNELS + tl.arange(0, CHANNELS)
    # Past an edge, the last pixel or channel is computed again, and not stored.
    last_pixel, last_channel = tl.minimum(pixel, pixels - 1), tl.minimum(channel, outputs - 1).to(tl.int64)
    source, weight_row = image * pixels + last_pixel, phase * outputs + last_channel
    await_inputs(PDL)

    total = _window_product(
        x + source * inputs, _neighbours(last_pixel, height, width),
        weight + weight_row * (taps * taps * inputs), inputs, width, taps, phase, STEP_BYTES,
    )  # fmt: skip
    if scales is not None:
        total *= tl.load(scales + weight_row)[None, :]
    shortcut_rows = shortcut + last_channel * (head_vectors + tail_vectors) * 8
    part, depth = head, head_vectors * 8
    for _ in range(tl.minimum(head_vectors, 1) + tl.minimum(tail_vectors, 1)):
        total = add_product(total, part + source * depth, shortcut_rows, depth, STEP_BYTES)
        shortcut_rows += depth
        part, depth = tail, tail_vectors * 8

    wanted, counted = channel < outputs, pixel[:, None] < pixels
    offset = tl.load(bias + channel, wanted, 0.0).to(tl.float32)
    offset += tl.load(shift + image * shift_stride * 8 + channel, wanted & (has_shift != 0), 0.0)
    target = ((pixel // width * zoom + phase // 2) * width + pixel % width) * zoom + phase % 2
    start, cells = image * pixels * phases * outputs, target[:, None] * outputs + channel[None, :]
    inside = counted & wanted[None, :]
    total += offset[None, :]
    if has_residual != 0:
        total += tl.load(residual + start + cells, inside)
    rounded = total.to(y.dtype.element_ty)
    tl.store(y + start + cells, rounded, inside)
    record = ((image * outputs + channel) * runs + run) * phases + phase
    store_moments(moments, record, wanted, rounded, counted, tl.minimum(pixels - run * PIXELS, PIXELS), 0)
