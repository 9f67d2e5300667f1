"""Nearest 2x upsampling and a 3x3 convolution as one 2x2 convolution, at 4/9 of the arithmetic.

An output pixel's 3x3 window covers only 2x2 source pixels. Along each axis, the taps (a, b, c) act as
(a, b + c) on even outputs and as (a + b, c) on odd ones. With padding 1 throughout:

    conv(upsample(x), w) + bias = interleave_phases(conv(x, phase_weights(w)), bias)
"""

from __future__ import annotations

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.conv.taps import dense_taps
from compilefast.ops.linear.bias_residual import bias_residual_reference
from compilefast.ops.operands import as_dense, cdiv, vector_size
from compilefast.ops.primitives import await_inputs, vector_block
from compilefast.ops.toolchain import jit, tl

BLOCK_VECTORS = 256


@jit
def _phase_weights_kernel(
    w: tl.tensor, folded: tl.tensor, outputs: tl.int32, row_vectors: tl.int32,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, column = vector_block(tl.program_id(0), row_vectors, BLOCK)
    channel = column * VECTOR + tl.arange(0, VECTOR)[None, :]
    inside = row < 16 * outputs.to(tl.int64)
    phase, output = row // 4 // outputs, row // 4 % outputs
    await_inputs(PDL)
    total = tl.zeros((BLOCK, VECTOR), tl.float32)
    for tap in tl.static_range(9):
        # Tap t of phase p falls on source pixel (t + p + 1) // 2 - p of the two.
        on_row = (tap // 3 + phase // 2 + 1) // 2 - phase // 2 == row // 2 % 2
        on_column = (tap % 3 + phase % 2 + 1) // 2 - phase % 2 == row % 2
        source = w + (output * 9 + tap) * row_vectors * VECTOR + channel
        total += tl.load(source, inside & on_row & on_column, 0.0)
    tl.store(folded + row * row_vectors * VECTOR + channel, total, inside)


@jit
def _interleave_kernel(
    phases: tl.tensor, bias: tl.tensor, y: tl.tensor, height: tl.int32, width: tl.int32,
    pixel_vectors: tl.int32, line_blocks: tl.int32, has_bias: tl.int32,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    line, block = tl.program_id(0) // line_blocks, tl.program_id(0) % line_blocks
    image, top = line // (2 * height), line % (2 * height)
    left, column = vector_block(block, pixel_vectors, BLOCK)
    channel = column * VECTOR + tl.arange(0, VECTOR)[None, :]
    inside = left < 2 * width
    source_pixel = (image.to(tl.int64) * (height + 1) + (top + 1) // 2) * (width + 1) + (left + 1) // 2
    source = phases + (source_pixel * 4 + top % 2 * 2 + left % 2) * pixel_vectors * VECTOR + channel
    await_inputs(PDL)
    value = tl.load(source, inside).to(tl.float32) + tl.load(bias + channel, has_bias != 0, 0.0)
    tl.store(y + (line.to(tl.int64) * 2 * width + left) * pixel_vectors * VECTOR + channel, value, inside)


def phase_weights(w: Tensor) -> Tensor:
    """[O, 3, 3, I] -> [4 * O, 2, 2, I], in the order (row phase, column phase, O)."""
    if not dispatch.runs_kernel(w) or w.shape[1:-1] != (3, 3):
        return phase_weights_reference(w)
    outputs, inputs = w.shape[0], w.shape[3]
    vector = vector_size(w, inputs)
    folded = w.new_empty((4 * outputs, 2, 2, inputs))
    dispatch.launch(
        _phase_weights_kernel, (cdiv(folded.numel(), BLOCK_VECTORS * vector),), w.device,
        dense_taps(w), folded, outputs, inputs // vector, BLOCK=BLOCK_VECTORS, VECTOR=vector,
    )  # fmt: skip
    return folded


def interleave_phases(y: Tensor, bias: Tensor | None = None) -> Tensor:
    """[N, H + 1, W + 1, 4 * O] -> [N, 2 * H, 2 * W, O]."""
    images, height, width, channels = y.shape[0], y.shape[1] - 1, y.shape[2] - 1, y.shape[3] // 4
    if not dispatch.runs_kernel(y, (bias, (channels,))) or y.shape[3] % 4 or height * width == 0:
        return interleave_phases_reference(y, bias)
    vector = vector_size(y, channels)
    line_blocks = cdiv(2 * width * channels, BLOCK_VECTORS * vector)
    out = y.new_empty((images, 2 * height, 2 * width, channels))
    dispatch.launch(
        _interleave_kernel, (images * 2 * height * line_blocks,), y.device,
        y.contiguous(), as_dense(bias, out), out, height, width, channels // vector, line_blocks,
        int(bias is not None), BLOCK=BLOCK_VECTORS, VECTOR=vector,
    )  # fmt: skip
    return out


def phase_weights_reference(w: Tensor) -> Tensor:
    def fold(taps: Tensor, dim: int) -> Tensor:
        a, b, c = taps.unbind(dim)
        return torch.stack([torch.stack([a, b + c], dim), torch.stack([a + b, c], dim)])

    wide = w.to(torch.promote_types(w.dtype, torch.float32))
    return fold(fold(wide, -2), -3).flatten(0, 2).to(w.dtype).contiguous()


def interleave_phases_reference(y: Tensor, bias: Tensor | None = None) -> Tensor:
    images, height, width, channels = y.shape[0], y.shape[1] - 1, y.shape[2] - 1, y.shape[3] // 4
    phases = y.unflatten(-1, (2, 2, channels))
    lines = [torch.stack([phases[:, a : a + height, b : b + width, a, b] for b in (0, 1)], 3) for a in (0, 1)]
    return bias_residual_reference(
        torch.stack(lines, 2).reshape(images, 2 * height, 2 * width, channels), bias
    )
