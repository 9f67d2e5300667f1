"""The convolution's kernels. `conv_gemm.py` holds the formula and the launcher.

A *tile* is some output channels by a *box* of pixels: IMAGES squares of SIDE x SIDE. A *step* multiplies one
tap's weights by the box, moved by that tap; what TMA reads outside the map is zero, which is the padding.
Channels are the product's rows. So a thread holds many pixels of few channels, and moments cost little.
(And Triton would pass a reshaped left operand through registers.) Triton's blocks are powers of two, so a
tile of 320 channels is two products: 256, and the *rest*.

The last tiles may each be split over several programs, whose fp32 parts a second launch adds in order.
"""

from __future__ import annotations

from compilefast.ops.norm.moments import store_moments
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import gdc_wait, jit, tl


@jit
def _locate(
    tile: tl.tensor, sizes: tl.tensor, tile_channels: tl.tensor, IMAGES: tl.constexpr, SIDE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's first channel and its *place*: image, top, left, upsampling phase, chunk, chunks an image."""
    _, height, width, outputs, zoom = sizes
    channel_tiles, phases, across = tl.cdiv(outputs, tile_channels), zoom * zoom, tl.cdiv(width, SIDE)
    chunks = tl.cdiv(height, SIDE) * across * phases
    box, channel = tile // channel_tiles, tile % channel_tiles * tile_channels
    image, chunk = box // chunks * IMAGES, box % chunks
    square, phase = chunk // phases, chunk % phases
    return channel, (image, square // across * SIDE, square % across * SIDE, phase, chunk, chunks)


@jit
def _cells(
    channel: tl.tensor, place: tl.tensor, sizes: tl.tensor,
    CHANNELS: tl.constexpr, IMAGES: tl.constexpr, SIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A tile in the output: its start, and from there the offsets [pixels, CHANNELS] and which exist."""
    image, top, left, phase = place[:4]
    images, height, width, outputs, zoom = sizes
    line = (image.to(tl.int64) * height + top) * zoom + phase // 2
    start = ((line * width + left) * zoom + phase % 2) * outputs + channel
    pixel, column = tl.arange(0, IMAGES * SIDE * SIDE)[:, None], tl.arange(0, CHANNELS)[None, :]
    later, down, right = pixel // (SIDE * SIDE), pixel // SIDE % SIDE, pixel % SIDE
    offsets = ((later * height + down) * zoom * width + right) * zoom * outputs + column
    inside = (later < images - image) & (down < height - top) & (right < width - left)
    return start, offsets, inside & (column < outputs - channel)


@jit
def _load_terms(
    terms: tl.tensor, first: tl.tensor, place: tl.tensor, sizes: tl.tensor,
    CHANNELS: tl.constexpr, IMAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    bias, shift, shift_stride, has_shift = terms
    channel = first + tl.arange(0, CHANNELS)[:, None, None]
    image = place[0] + tl.arange(0, IMAGES)[None, :, None]
    shifts = shift + image.to(tl.int64) * shift_stride * 8 + channel
    wanted = (channel < sizes[3]) & (image < sizes[0]) & (has_shift != 0)
    return tl.load(bias + channel, channel < sizes[3], 0.0), tl.load(shifts, wanted, 0.0)


@jit
def _round_and_measure(
    total: tl.tensor, terms: tl.tensor, moments: tl.tensor, first: tl.tensor, place: tl.tensor,
    sizes: tl.tensor, IMAGES: tl.constexpr, SIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total` [channels, pixels] plus the terms, as [pixels, channels] in their dtype. Stores its moments."""
    CHANNELS: tl.constexpr = total.shape[0]
    images, height, width, outputs, _ = sizes
    by_image = total.reshape(CHANNELS, IMAGES, SIDE * SIDE) + (terms[0].to(tl.float32) + terms[1])
    rounded = by_image.to(terms[0].dtype)
    pixel = tl.arange(0, SIDE * SIDE)[None, None, :]
    lines, columns = tl.minimum(height - place[1], SIDE), tl.minimum(width - place[2], SIDE)
    counted = (pixel < lines * SIDE) & (pixel % SIDE < columns)
    channel, image = first + tl.arange(0, CHANNELS)[:, None], place[0] + tl.arange(0, IMAGES)[None, :]
    record = (image.to(tl.int64) * outputs + channel) * place[5] + place[4]
    wanted = (channel < outputs) & (image < images)
    store_moments(moments, record, wanted, rounded, counted, lines * columns, 2)
    return rounded.reshape(CHANNELS, IMAGES * SIDE * SIDE).T


@jit
def _finish(
    total: tl.tensor, terms: tl.tensor, residual: tl.tensor, has_residual: tl.tensor,
    y: tl.tensor, moments: tl.tensor, channel: tl.tensor, place: tl.tensor, sizes: tl.tensor,
    IMAGES: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`residual` and `y` are seen as [N, H, zoom, W, zoom * O]."""
    corner = [place[0], place[1], place[3] // 2, place[2], place[3] % 2 * sizes[3] + channel]
    if has_residual != 0:
        total += residual.load(corner).reshape(total.shape[1], total.shape[0]).T.to(tl.float32)
    rounded = _round_and_measure(total, terms, moments, channel, place, sizes, IMAGES, SIDE)
    y.store(corner, rounded.reshape(y.block_shape))


@jit
def _store_part(part: tl.tensor, total: tl.tensor, TILE_CHANNELS: tl.constexpr) -> None:
    """In the order of the tensor cores' registers, which spares a trip through shared memory."""
    CHANNELS: tl.constexpr = total.shape[0]
    OCTETS: tl.constexpr = total.shape[1] // 8
    in_order = total.reshape(CHANNELS // 16, 2, 8, OCTETS, 4, 2).permute(3, 0, 2, 4, 1, 5)
    cells = tl.arange(0, OCTETS)[:, None] * (8 * TILE_CHANNELS) + tl.arange(0, 8 * CHANNELS)[None, :]
    tl.store(part + cells, in_order.reshape(OCTETS, 8 * CHANNELS))


@jit
def _scaled(total: tl.tensor, scales: tl.tensor, first: tl.tensor, rows: tl.tensor) -> tl.tensor:
    row = first + tl.arange(0, total.shape[0])[:, None]
    return total * tl.load(scales + row, row < rows, 0.0)


@jit
def conv_kernel(
    x: tl.tensor, head: tl.tensor, tail: tl.tensor,
    weight: tl.tensor, shortcut: tl.tensor, residual: tl.tensor, y: tl.tensor,
    weight_rest: tl.tensor, shortcut_rest: tl.tensor, residual_rest: tl.tensor, y_rest: tl.tensor,
    scales: tl.tensor, inputs: tl.int32, reciprocal: tl.int32, head_inputs: tl.int32,
    steps: tl.int32, parts: tl.tensor, whole_tiles: tl.int32, split: tl.int32,
    bias: tl.tensor, shift: tl.tensor, shift_stride: tl.int32, has_shift: tl.int32,
    has_residual: tl.int32, moments: tl.tensor,
    images: tl.int32, height: tl.int32, width: tl.int32, output_vectors: tl.int32, zoom: tl.int32,
    IMAGES: tl.constexpr, SIDE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`reciprocal` is 2^22 over a tap's steps, rounded up."""
    PIXELS: tl.constexpr = IMAGES * SIDE * SIDE
    DEPTH: tl.constexpr = weight.block_shape[1]
    SHORTCUT_DEPTH: tl.constexpr = shortcut.block_shape[1]
    outputs, taps, tap_steps = output_vectors * 8, 4 - zoom, tl.cdiv(inputs, DEPTH)
    sizes, term_sources = (images, height, width, outputs, zoom), (bias, shift, shift_stride, has_shift)
    slot = tl.program_id(0) - whole_tiles
    whole = slot < 0
    first = tl.where(whole, 0, slot % split * steps // split)
    last = tl.where(whole, steps, (slot % split + 1) * steps // split)
    tile = whole_tiles + tl.where(whole, slot, slot // split)
    channel, place = _locate(tile, sizes, MAIN + REST, IMAGES, SIDE)
    image, top, left, phase = place[:4]
    row = phase * outputs + channel
    if PDL:  # Unlike `await_inputs`, this holds the next kernel back: it would crowd onto the few idle SMs.
        gdc_wait()

    terms = _load_terms(term_sources, channel, place, sizes, MAIN, IMAGES)  # They arrive during the loop.
    total = tl.zeros((MAIN, PIXELS), tl.float32)
    if REST:
        rest_terms = _load_terms(term_sources, channel + MAIN, place, sizes, REST, IMAGES)
        rest = tl.zeros((REST, PIXELS), tl.float32)
    window_steps = taps * taps * tap_steps
    for step in range(first, tl.minimum(last, window_steps)):
        tap = step * reciprocal >> 22
        depth = (step - tap * tap_steps) * DEPTH
        tap_row = tap * tl.where(taps == 3, 11, 16) >> 5  # tap // taps
        tap_top, tap_left = top + phase // 2 - 1 + tap_row, left + phase % 2 - 1 + tap - tap_row * taps
        box = x.load([image, tap_top, tap_left, depth]).reshape(PIXELS, DEPTH).T
        if REST:
            rest = tl.dot(weight_rest.load([row + MAIN, tap * inputs + depth]), box, rest)
        total = tl.dot(weight.load([row, tap * inputs + depth]), box, total)
    if scales is not None:
        total = _scaled(total, scales, row, zoom * zoom * outputs)
        if REST:
            rest = _scaled(rest, scales, row + MAIN, zoom * zoom * outputs)
    if last > window_steps:
        head_steps = tl.cdiv(head_inputs, SHORTCUT_DEPTH)
        for step in range(tl.maximum(first - window_steps, 0), last - window_steps):
            source, column, skipped = head, step * SHORTCUT_DEPTH, 0
            if step >= head_steps:
                source, column, skipped = tail, (step - head_steps) * SHORTCUT_DEPTH, head_inputs
            block = source.load([image, top, left, column]).reshape(PIXELS, SHORTCUT_DEPTH).T
            if REST:
                rest = tl.dot(shortcut_rest.load([channel + MAIN, skipped + column]), block, rest)
            total = tl.dot(shortcut.load([channel, skipped + column]), block, total)

    if whole:
        if REST:
            _finish(
                rest, rest_terms, residual_rest, has_residual, y_rest, moments, channel + MAIN, place,
                sizes, IMAGES, SIDE,
            )  # fmt: skip
        _finish(total, terms, residual, has_residual, y, moments, channel, place, sizes, IMAGES, SIDE)
    else:
        parts += slot * ((MAIN + REST) * PIXELS)
        _store_part(parts, total, MAIN + REST)
        if REST:
            _store_part(parts + 8 * MAIN, rest, MAIN + REST)


@jit
def conv_sum_kernel(
    residual: tl.tensor, y: tl.tensor, parts: tl.tensor, whole_tiles: tl.int32, split: tl.int32,
    bias: tl.tensor, shift: tl.tensor, shift_stride: tl.int32, has_shift: tl.int32,
    has_residual: tl.int32, moments: tl.tensor,
    images: tl.int32, height: tl.int32, width: tl.int32, output_vectors: tl.int32, zoom: tl.int32,
    IMAGES: tl.constexpr, SIDE: tl.constexpr, UNROLL: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program finishes 16 channels of one split tile."""
    PIXELS: tl.constexpr = IMAGES * SIDE * SIDE
    strip, tile, tile_channels = tl.program_id(0), tl.program_id(1), 16 * tl.num_programs(0)
    sizes, part_size = (images, height, width, output_vectors * 8, zoom), tile_channels * PIXELS
    channel, place = _locate(whole_tiles + tile, sizes, tile_channels, IMAGES, SIDE)
    channel += 16 * strip
    start, offsets, inside = _cells(channel, place, sizes, 16, IMAGES, SIDE)
    parts += tile * split * part_size + strip * 128
    cells = tl.arange(0, PIXELS // 8)[:, None] * (8 * tile_channels) + tl.arange(0, 128)[None, :]
    await_inputs(PDL)
    terms = _load_terms((bias, shift, shift_stride, has_shift), channel, place, sizes, 16, IMAGES)
    extra = tl.load(residual + start + offsets, inside & (has_residual != 0))
    in_order = tl.zeros((PIXELS // 8, 128), tl.float32)
    for first in range(0, split, UNROLL):
        for index in tl.static_range(UNROLL):
            in_order += tl.load(parts + (first + index) * part_size + cells, first + index < split, 0.0)
    total = in_order.reshape(PIXELS // 8, 8, 4, 2, 2).permute(3, 1, 0, 2, 4).reshape(16, PIXELS)
    if has_residual != 0:
        total += extra.T.to(tl.float32)
    rounded = _round_and_measure(total, terms, moments, channel, place, sizes, IMAGES, SIDE)
    tl.store(y + start + offsets, rounded, inside)
