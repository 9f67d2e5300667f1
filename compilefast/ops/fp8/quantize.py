"""Rows as e4m3 values and an fp32 scale each: x = values * scales[..., None], to within 1 part in 16.

A row's scale comes from its own largest magnitude, so nothing overflows and nothing is calibrated.
"""

from __future__ import annotations

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.fp8 import ALIGNMENT, E4M3, E4M3_MAX, runs_kernel
from compilefast.ops.operands import as_aligned, as_rows
from compilefast.ops.primitives import await_inputs, e4m3_scale, to_e4m3
from compilefast.ops.toolchain import jit, tl

BLOCK = 2048


@jit
def _load(x: tl.tensor, factors: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    block = tl.load(x + column, column < width, 0.0).to(tl.float32)
    if factors is not None:
        block *= tl.load(factors + column, column < width, 0.0)
    return block


@jit
def _quantize_rows_kernel(
    x: tl.tensor, x_stride: tl.int64, factors: tl.tensor, values: tl.tensor, scales: tl.tensor,
    units: tl.int32, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    width = units * 16
    x += row * x_stride * 8
    values += row * width
    column = tl.arange(0, BLOCK)
    await_inputs(PDL)
    first = _load(x, factors, column, width)
    peaks = tl.abs(first)
    for start in range(BLOCK, width, BLOCK):
        peaks = tl.maximum(peaks, tl.abs(_load(x, factors, start + column, width)))
    scale = e4m3_scale(tl.max(peaks, 0))
    inverse = 1.0 / scale
    tl.store(scales + row, scale)
    tl.store(values + column, to_e4m3(first * inverse), column < width)
    for start in range(BLOCK, width, BLOCK):
        later = to_e4m3(_load(x, factors, start + column, width) * inverse)
        tl.store(values + start + column, later, start + column < width)


def quantize_rows(x: Tensor, factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns (values, scales) of x, or of x times `factors`, which are fp32 and one for each column."""
    if not runs_kernel(x):
        return quantize_rows_reference(x if factors is None else x * factors)
    values, scales = x.new_empty(x.shape, dtype=E4M3), x.new_empty(x.shape[:-1], dtype=torch.float32)
    dispatch.launch(
        _quantize_rows_kernel, (scales.numel(),), x.device,
        *as_rows(x, 8, x), None if factors is None else as_aligned(factors), values, scales,
        x.shape[-1] // ALIGNMENT, BLOCK=BLOCK,
    )  # fmt: skip
    return values, scales


def quantize_rows_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = peak_scales(x).contiguous()
    return (x.float() / scales[..., None]).to(E4M3).contiguous(), scales


def saturated(x: Tensor) -> Tensor:
    """In e4m3, as the kernels convert. PyTorch would make NaN of what is beyond its range."""
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def peak_scales(x: Tensor) -> Tensor:
    """`e4m3_scale` of each row's largest magnitude."""
    return x.abs().amax(-1).float().clamp_min(1e-20) / E4M3_MAX
