"""A whole map as e4m3 values in one unit, for a convolution whose input has no bound.

The unit is the power of two that fits the largest magnitude. So it moves only exponents, and an image is
rounded alike in any batch, unless it is thousands of times smaller than another.
"""

from __future__ import annotations

import torch
from torch import Tensor

from compilefast.ops import dispatch, fp8
from compilefast.ops.fp8.quantize import peak_scales, saturated
from compilefast.ops.operands import as_aligned, cdiv
from compilefast.ops.primitives import await_inputs, e4m3_scale, to_e4m3
from compilefast.ops.toolchain import jit, tl

PEAKS = 512  # The programs that look for the largest magnitude.
BLOCK = 4096


@jit
def _conv_input_peaks_kernel(
    x: tl.tensor, peaks: tl.tensor, vectors: tl.int64, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    largest = tl.zeros((BLOCK,), tl.float32)
    await_inputs(PDL)
    for block in range(tl.program_id(0), tl.cdiv(vectors * 16, BLOCK).to(tl.int32), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(x + index, index < vectors * 16, 0.0).to(tl.float32)))
    tl.store(peaks + tl.program_id(0), tl.max(largest, 0))


@jit
def _conv_input_quantize_kernel(
    x: tl.tensor, peaks: tl.tensor, weight_scales: tl.tensor, values: tl.tensor, scales: tl.tensor,
    vectors: tl.int64, peak_count: tl.int32, outputs: tl.int32,
    BLOCK: tl.constexpr, PEAKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    index, each = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PEAKS)
    await_inputs(PDL)
    block = tl.load(x + index, index < vectors * 16, 0.0)
    least = e4m3_scale(tl.max(tl.load(peaks + each, each < peak_count, 0.0), 0))
    unit = ((least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(values + index, to_e4m3(block.to(tl.float32) * (1.0 / unit)), index < vectors * 16)
    for start in range(tl.program_id(0) * PEAKS, outputs, tl.num_programs(0) * PEAKS):
        row = start + each
        tl.store(scales + row, tl.load(weight_scales + row, row < outputs) * unit, row < outputs)


def quantize_map(x: Tensor, weight_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values, and `weight_scales` times their unit."""
    if not fp8.runs_kernel(x):
        return quantize_map_reference(x, weight_scales)
    x, vectors, blocks = as_aligned(x), x.numel() // 16, cdiv(x.numel(), BLOCK)
    values, scales = x.new_empty(x.shape, dtype=fp8.E4M3), weight_scales.new_empty(weight_scales.shape)
    peaks = scales.new_empty(min(blocks, PEAKS))
    dispatch.launch(_conv_input_peaks_kernel, (len(peaks),), x.device, x, peaks, vectors, BLOCK=BLOCK)
    dispatch.launch(
        _conv_input_quantize_kernel, (blocks,), x.device, x, peaks, as_aligned(weight_scales), values, scales,
        vectors, len(peaks), len(scales), BLOCK=BLOCK, PEAKS=PEAKS,
    )  # fmt: skip
    return values, scales


def quantize_map_reference(x: Tensor, weight_scales: Tensor) -> tuple[Tensor, Tensor]:
    unit = torch.exp2(peak_scales(x.flatten()).log2().ceil())
    return saturated(x.float() / unit).contiguous(), weight_scales * unit
