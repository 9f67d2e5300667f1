"""A 3-D convolution over a video's frames, those cached before them, and frames of zeros before those.

    y = conv3d(cat(zeros, earlier, x), weight) + bias[O] + residual

Videos are [N, T, H, W, C] and the weight is [O, frames, side, side, I]. Frames are padded to keep their size.

On Hopper this is an implicit GEMM like that of `conv_kernel.py`. It reads both videos where they lie, and
skips the taps that fall on frames of zeros. Other cards have cuDNN do it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, library
from compilefast.ops.conv.transpose import dense_frames
from compilefast.ops.linear.bias_residual import bias_residual
from compilefast.ops.operands import as_aligned, as_dense, cdiv, flags
from compilefast.ops.toolchain import TensorDescriptor, gdc_wait, jit, tl


class Tile(NamedTuple):
    height: int
    width: int
    main: int  # output channels
    rest: int
    depth: int  # input channels in a step
    stages: int


def choose_tile(inputs: int, outputs: int) -> Tile:
    """The one that multiplies the fewest absent channels."""
    depth, stages = (32, 7) if 0 < inputs % 64 <= 32 else (64, 4)
    if outputs % 192 == 0 and outputs % 128:
        return Tile(16, 16, 128, 64, depth, stages)
    return Tile(16, 16, 64 if outputs <= 64 else 128, 0, depth, stages)


@jit
def _finish(
    total: tl.tensor, terms: tl.tensor, residual: tl.tensor, y: tl.tensor, place: tl.tensor, first: tl.tensor
) -> None:  # fmt: skip
    bias, biases, has_residual = terms
    corner, channel = [place[0], place[1], place[2], first], first + tl.arange(0, total.shape[0])[:, None]
    total += tl.load(bias + channel, channel < biases, 0.0).to(tl.float32)
    if has_residual != 0:
        total += residual.load(corner).reshape(total.shape[1], total.shape[0]).T.to(tl.float32)
    y.store(corner, total.to(y.dtype).T.reshape(y.block_shape))


@jit
def _causal_conv_kernel(
    x: tl.tensor, earlier: tl.tensor, weight: tl.tensor, residual: tl.tensor, y: tl.tensor,
    weight_rest: tl.tensor, residual_rest: tl.tensor, y_rest: tl.tensor,
    bias: tl.tensor, biases: tl.int32, has_residual: tl.int32,
    zeros: tl.int32, earlier_frames: tl.int32, x_frames: tl.int32, frames: tl.int32,
    down: tl.int32, across: tl.int32, channel_tiles: tl.int32,
    INPUTS: tl.constexpr, SIDE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The descriptors take frames as images. Tiles that read the same pixels are neighbours in the grid."""
    PIXELS: tl.constexpr = HEIGHT * WIDTH
    TAP_STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    FRAME_STEPS: tl.constexpr = SIDE * SIDE * TAP_STEPS
    channel, tile = tl.program_id(0) % channel_tiles * (MAIN + REST), tl.program_id(0) // channel_tiles
    frame, box = tile % frames, tile // frames
    video, top, left = box // (down * across), box // across % down * HEIGHT, box % across * WIDTH
    first = tl.maximum(zeros - frame, 0) * FRAME_STEPS
    last = (zeros + earlier_frames + x_frames - frames + 1) * FRAME_STEPS
    if PDL:  # As in `conv_kernel`, the next kernel is held back.
        gdc_wait()

    total = tl.zeros((MAIN, PIXELS), tl.float32)
    if REST:
        rest = tl.zeros((REST, PIXELS), tl.float32)
    tl.assume(first < last)  # With a path around the loop, ptxas makes each product wait for the last.
    for step in range(first, last):
        tap, depth, moment = step // TAP_STEPS, step % TAP_STEPS * DEPTH, frame - zeros + step // FRAME_STEPS
        source, image = earlier, video * earlier_frames + moment
        if moment >= earlier_frames:
            source, image = x, video * x_frames + moment - earlier_frames
        corner = [image, top + tap // SIDE % SIDE - SIDE // 2, left + tap % SIDE - SIDE // 2, depth]
        pixels = source.load(corner).reshape(PIXELS, DEPTH).T
        if REST:
            rest = tl.dot(weight_rest.load([channel + MAIN, tap * INPUTS + depth]), pixels, rest)
        total = tl.dot(weight.load([channel, tap * INPUTS + depth]), pixels, total)

    terms, place = (bias, biases, has_residual), (video * frames + frame, top, left)
    if REST:
        _finish(rest, terms, residual_rest, y_rest, place, channel + MAIN)
    _finish(total, terms, residual, y, place, channel)


def causal_conv(
    x: Tensor,
    earlier: Tensor | None,
    zeros: int,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    """There are fewer frames of `zeros` than the weight has frames."""
    videos, given, height, width, inputs = x.shape
    outputs, cached = len(weight), 0 if earlier is None else earlier.shape[1]
    sizes = (videos, zeros + cached + given - weight.shape[1] + 1, height, width, outputs)
    if (
        dispatch.runs_kernel(
            x, (earlier, (videos, cached, height, width, inputs)), (weight, (*weight.shape[:4], inputs)),
            (bias, (outputs,)), (residual, sizes),
        )
        and dispatch.card(x.device).has_warpgroup_mma
        and x.element_size() == 2
        and inputs % 8 == 0
        and (residual is None or outputs % 8 == 0)
    ):  # fmt: skip
        # Rows are written in whole 16-byte units.
        y = x.new_empty((*sizes[:-1], cdiv(outputs, 8) * 8))
        _launch(x, earlier if cached else None, zeros, weight, bias, residual, y)
        return y[..., :outputs].contiguous() if outputs % 8 else y
    return causal_conv_reference(x, earlier, zeros, weight, bias, residual)


def _launch(
    x: Tensor, earlier: Tensor | None, zeros: int, weight: Tensor, bias: Tensor | None,
    residual: Tensor | None, y: Tensor,
) -> None:  # fmt: skip
    (videos, frames, height, width, _), (outputs, _, side, _, inputs) = y.shape, weight.shape
    tile, rows = choose_tile(inputs, outputs), as_aligned(weight).flatten(1)

    def boxes(video: Tensor, channels: int) -> Any:
        _, _, lines, pixels, size = video.shape
        shape, strides = (
            [videos * video.shape[1], lines, pixels, size],
            [lines * pixels * size, pixels * size],
        )
        return TensorDescriptor(video, shape, [*strides, size, 1], [1, tile.height, tile.width, channels])

    # Each descriptor costs host time, so another of its type stands in for an absent one.
    source = boxes(dense_frames(x), tile.depth)
    descriptors = [source, source if earlier is None else boxes(dense_frames(earlier), tile.depth)]
    addend = None if residual is None else dense_frames(residual)
    for channels in filter(None, (tile.main, tile.rest)):
        taps = TensorDescriptor(rows, list(rows.shape), [rows.shape[1], 1], [channels, tile.depth])
        target = boxes(y, channels)
        descriptors += [taps, target if addend is None else boxes(addend, channels), target]
    counts = cdiv(height, tile.height), cdiv(width, tile.width), cdiv(outputs, tile.main + tile.rest)
    dispatch.launch(
        _causal_conv_kernel, (videos * frames * counts[0] * counts[1] * counts[2],), x.device,
        *descriptors, *[None] * (8 - len(descriptors)),
        as_aligned(as_dense(bias, y)), 0 if bias is None else outputs, *flags(residual is not None),
        zeros, 0 if earlier is None else earlier.shape[1], x.shape[1], frames, *counts,
        INPUTS=inputs, SIDE=side, HEIGHT=tile.height, WIDTH=tile.width, MAIN=tile.main, REST=tile.rest,
        DEPTH=tile.depth, num_warps=8, num_stages=tile.stages,
    )  # fmt: skip


def causal_conv_reference(
    x: Tensor,
    earlier: Tensor | None,
    zeros: int,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    parts = [x.new_zeros((len(x), zeros, *x.shape[2:]))] if zeros else []
    parts += [dense_frames(part) for part in (earlier, x) if part is not None]
    frames, border = torch.cat(parts, 1) if len(parts) > 1 else parts[0], weight.shape[2] // 2
    del parts
    taps = weight.contiguous().movedim(-1, 1)
    if weight.shape[1] == 1:
        images = library.conv(frames.flatten(0, 1), taps[:, :, 0], [1, 1], [border, border], [1, 1], 1)
        y = images.unflatten(0, frames.shape[:2])
    else:
        y = F.conv3d(frames.movedim(-1, 1), taps, padding=(0, border, border)).movedim(1, -1)
    del frames
    return y.contiguous() if bias is None and residual is None else bias_residual(y, bias, residual)
