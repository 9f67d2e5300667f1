"""GroupNorm's kernel. `group_norm.py` holds the formula, the tile rules and the launcher.

A program owns a *slab* of one image, which is a few whole groups that end on a vector boundary, over a
*chunk* of its pixels. Its lanes are dealt across the slab's vectors, pixel after pixel: 256 lanes cover
51 pixels of a 40-channel slab. So hardly a lane idles at any width, and each keeps its channels for good.
A *tile* is a tuple of UNROLL such [LANES, VECTOR] blocks. (As one 3-D tensor, its layout would depend
on Triton's version.)

There are two steps, `measure` and `normalize`. With one chunk an image, one launch does both. With more,
a first launch leaves each chunk's moments in `partials`, and each program of a second merges them, in a
fixed order. Steps and operands are chosen at run time, so all of this is one compilation.
"""

from __future__ import annotations

from compilefast.ops.primitives import await_inputs, prefetch, silu
from compilefast.ops.toolchain import jit, tl


@jit
def _sum_by_group(
    values: tl.tensor, first_group: tl.tensor, group_of: tl.tensor, GROUPS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """[LANES, VECTOR] -> [1, GROUPS]. A lane's channels lie in SPAN groups, from `first_group` on."""
    group = tl.arange(0, GROUPS)[None, :]
    by_lane = tl.zeros((values.shape[0], GROUPS), tl.float32)
    for index in tl.static_range(SPAN):
        mine = values if SPAN == 1 else tl.where(group_of == first_group + index, values, 0.0)
        part = tl.sum(mine, 1, keep_dims=True)
        by_lane = part if GROUPS == 1 else tl.where(group == first_group + index, part, by_lane)
    return tl.sum(by_lane, 0, keep_dims=True)


@jit
def _spread(
    by_group: tl.tensor, first_group: tl.tensor, group_of: tl.tensor, GROUPS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """[1, GROUPS] -> [LANES, VECTOR]: each channel gets its group's value."""
    spread = tl.zeros(group_of.shape, tl.float32)
    if GROUPS == 1:
        spread += by_group
    else:
        group = tl.arange(0, GROUPS)[None, :]
        for index in tl.static_range(SPAN):
            value = tl.sum(tl.where(group == first_group + index, by_group, 0.0), 1, keep_dims=True)
            spread = tl.where(group_of >= first_group + index, value, spread)
    return spread


@jit
def _divide(index: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """Floor division of a small index, at a tenth of the cost. The half keeps it clear of rounding."""
    return ((index + 0.5) * reciprocal).to(tl.int32)


@jit
def _addresses(base: tl.tensor, stride: tl.tensor, pixel: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    addresses = base + (pixel * stride).to(tl.int64) * VECTOR + tl.arange(0, VECTOR)[None, :]
    # The compiler loses track of alignment where a lane picks between two tensors. `as_rows` ensures it.
    return tl.multiple_of(addresses, [1, VECTOR * base.dtype.element_ty.primitive_bitwidth // 8])


@jit
def _load_tile(
    base: tl.tensor, stride: tl.tensor, pixel: tl.tensor, step: tl.tensor, end: tl.tensor,
    wanted: tl.tensor, UNROLL: tl.constexpr, VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    tile = ()  # type: tuple[tl.tensor, ...]
    for block in tl.static_range(UNROLL):
        here = pixel + block * step
        tile += (tl.load(_addresses(base, stride, here, VECTOR), wanted & (here < end), 0.0),)
    return tile


@jit
def _store_tile(
    base: tl.tensor, stride: tl.tensor, pixel: tl.tensor, step: tl.tensor, end: tl.tensor,
    wanted: tl.tensor, tile: tl.tensor, UNROLL: tl.constexpr, VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Returns the tile as it was rounded: the moments must be those of what is read back."""
    stored = ()  # type: tuple[tl.tensor, ...]
    for block in tl.static_range(UNROLL):
        here = pixel + block * step
        rounded = tile[block].to(base.dtype.element_ty)
        tl.store(_addresses(base, stride, here, VECTOR), rounded, wanted & (here < end))
        stored += (rounded.to(tl.float32),)
    return stored


@jit
def _add(tile: tl.tensor, other: tl.tensor, offset: tl.tensor, UNROLL: tl.constexpr) -> tuple[tl.tensor, ...]:
    sums = ()  # type: tuple[tl.tensor, ...]
    for block in tl.static_range(UNROLL):
        value = tile[block].to(tl.float32) + offset
        if other is not None:
            value += other[block]
        sums += (value,)
    return sums


@jit
def group_norm_kernel(
    x: tl.tensor, x_stride: tl.int32, residual: tl.tensor, residual_stride: tl.int32,
    tail: tl.tensor, tail_stride: tl.int32, shift: tl.tensor, shift_stride: tl.int32,
    pre_bias: tl.tensor, total: tl.tensor, head_vectors: tl.int32,
    has_residual: tl.int32, has_shift: tl.int32, has_pre_bias: tl.int32, has_total: tl.int32,
    measure: tl.int32, normalize: tl.int32,
    weight: tl.tensor, bias: tl.tensor, y: tl.tensor, partials: tl.tensor,
    pixels: tl.int32, chunk_pixels: tl.int32, last_tile: tl.int32, step: tl.int32,
    slab_vectors: tl.int32, group_size: tl.int32, eps: tl.float32,
    has_weight: tl.int32, has_bias: tl.int32, has_silu: tl.int32,
    GROUPS: tl.constexpr, SPAN: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr,
    VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A block covers `step` pixels, and a whole chunk's last tile starts `last_tile` pixels into it."""
    slab, chunk, image = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slabs, chunks = tl.num_programs(0), tl.num_programs(1)
    row_vectors = slabs * slab_vectors
    start = chunk * chunk_pixels
    end = tl.minimum(start + chunk_pixels, pixels)

    lane = tl.arange(0, LANES)[:, None]
    element = tl.arange(0, VECTOR)[None, :]
    group = tl.arange(0, GROUPS)[None, :]
    lane_pixel = _divide(lane, 1.0 / slab_vectors)
    active = lane_pixel < step
    slab_column = lane - lane_pixel * slab_vectors
    column = slab * slab_vectors + slab_column
    channel = column * VECTOR + element
    first_group = _divide(slab_column * VECTOR, 1.0 / group_size)
    group_of = _divide(slab_column * VECTOR + element, 1.0 / group_size)

    image_start = image.to(tl.int64) * pixels
    in_head = column < head_vectors
    stride = tl.where(in_head, x_stride, tail_stride)
    source = tl.where(in_head, x + column * VECTOR, tail + (column - head_vectors) * VECTOR)
    source += image_start * stride * VECTOR
    output = (image_start * row_vectors + column) * VECTOR
    shifts = shift + image.to(tl.int64) * shift_stride * VECTOR + channel
    means = partials + (image.to(tl.int64) * slabs + slab) * 2 * chunks * GROUPS + group
    image_count = pixels.to(tl.float32) * group_size
    if (slab + chunk + image == 0) & (measure != 0):
        prefetch(pre_bias, head_vectors * VECTOR, has_pre_bias)
        prefetch(weight, row_vectors * VECTOR, has_weight)
        prefetch(bias, row_vectors * VECTOR, has_bias)
    await_inputs(PDL)

    # Each step issues all of its first loads before it uses any. Both merge parts by Chan's formula:
    # m2 = sum(part's m2 + part's count * (part's mean - mean)^2).
    if measure != 0:
        residuals = residual + (image_start * residual_stride + column) * VECTOR
        adds = active & in_head & (has_residual != 0)
        tile = _load_tile(source, stride, start + lane_pixel, step, end, active, UNROLL, VECTOR)
        extra = _load_tile(residuals, residual_stride, start + lane_pixel, step, end, adds, UNROLL, VECTOR)
        offset = tl.load(pre_bias + channel, in_head & (has_pre_bias != 0), 0.0).to(tl.float32)
        offset += tl.load(shifts, has_shift != 0, 0.0)
        gain = tl.load(weight + channel, (has_weight & normalize) != 0, 1.0)
        intercept = tl.load(bias + channel, (has_bias & normalize) != 0, 0.0)
        values = _add(tile, extra, offset, UNROLL)

        # A lane sums deviations from its own first values, so a large mean cancels nothing.
        pivot = values[0]
        count = tl.zeros((LANES, 1), tl.float32)
        sums = tl.zeros((LANES, VECTOR), tl.float32)
        squares = tl.zeros((LANES, VECTOR), tl.float32)
        for first in range(start, end, UNROLL * step):
            pixel = first + lane_pixel
            if first > start:
                tile = _load_tile(source, stride, pixel, step, end, active, UNROLL, VECTOR)
                if has_residual != 0:
                    extra = _load_tile(residuals, residual_stride, pixel, step, end, adds, UNROLL, VECTOR)
                    values = _add(tile, extra, offset, UNROLL)
                else:
                    values = _add(tile, None, offset, UNROLL)
            if has_total != 0:
                values = _store_tile(
                    total + output, row_vectors, pixel, step, end, active, values, UNROLL, VECTOR
                )
            for block in tl.static_range(UNROLL):
                valid = active & (pixel + block * step < end)
                deviation = tl.where(valid, values[block] - pivot, 0.0)
                count += tl.where(valid, 1.0, 0.0)
                sums += deviation
                squares += deviation * deviation

        chunk_count = (end - start).to(tl.float32) * group_size
        mean = _sum_by_group(count * pivot + sums, first_group, group_of, GROUPS, SPAN) / chunk_count
        gap = pivot - _spread(mean, first_group, group_of, GROUPS, SPAN)
        m2 = _sum_by_group(squares + gap * (2.0 * sums + count * gap), first_group, group_of, GROUPS, SPAN)
        if x.dtype.element_ty == tl.float32:  # Only there do the last bits of a large mean show.
            mean += _sum_by_group(sums + count * gap, first_group, group_of, GROUPS, SPAN) / chunk_count
        if normalize == 0:
            tl.store(means + chunk * GROUPS, mean)
            tl.store(means + (chunks + chunk) * GROUPS, m2)
    else:
        chunk_mean = tl.load(means + lane * GROUPS, lane < chunks, 0.0)
        chunk_m2 = tl.load(means + (chunks + lane) * GROUPS, lane < chunks, 0.0)
        tile = _load_tile(source, stride, start + last_tile + lane_pixel, step, end, active, UNROLL, VECTOR)
        offset = tl.load(pre_bias + channel, has_pre_bias != 0, 0.0).to(tl.float32)
        offset += tl.load(shifts, has_shift != 0, 0.0)
        gain = tl.load(weight + channel, has_weight != 0, 1.0)
        intercept = tl.load(bias + channel, has_bias != 0, 0.0)
        chunk_sizes = tl.minimum(pixels - lane * chunk_pixels, chunk_pixels)
        counts = tl.where(lane < chunks, chunk_sizes.to(tl.float32) * group_size, 0.0)
        mean = tl.sum(counts * chunk_mean, 0, keep_dims=True) / image_count
        m2 = tl.sum(chunk_m2 + counts * (chunk_mean - mean) * (chunk_mean - mean), 0, keep_dims=True)
        if x.dtype.element_ty == tl.float32:
            mean += tl.sum(counts * (chunk_mean - mean), 0, keep_dims=True) / image_count
        values = _add(tile, None, offset, UNROLL)

    if normalize != 0:
        inverse = tl.rsqrt(tl.maximum(m2, 0.0) * (1.0 / image_count) + eps)
        scale = gain * _spread(inverse, first_group, group_of, GROUPS, SPAN)
        center = _spread(mean, first_group, group_of, GROUPS, SPAN)
        source = tl.where(has_total != 0, total + output, source)
        stride = tl.where(has_total != 0, row_vectors, stride)
        offset = tl.where(has_total != 0, 0.0, offset)
        # Backwards: the last tile is in registers, and those before it are likeliest to be in the cache.
        for done in range(0, last_tile + 1, UNROLL * step):
            pixel = start + last_tile - done + lane_pixel
            if done > 0:  # Of a `total` from this launch, a lane reads only what it wrote itself.
                tile = _load_tile(source, stride, pixel, step, end, active, UNROLL, VECTOR)
                values = _add(tile, None, offset, UNROLL)
            for block in tl.static_range(UNROLL):
                here = pixel + block * step
                normal = (values[block] - center) * scale + intercept
                if has_silu != 0:
                    normal = silu(normal)
                tl.store(_addresses(y + output, row_vectors, here, VECTOR), normal, active & (here < end))
