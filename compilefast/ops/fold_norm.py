"""A LayerNorm's parameters, moved into the linear layer after it:

linear(layer_norm(x + pre_bias, gain, offset), W, b) = (x @ W'.T + shift) / deviation(x + pre_bias) + b'

W' is W times the gain, less each row's mean, which makes the product blind to the mean of x.
"""

from __future__ import annotations

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import as_dense, as_rows, flags
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl

MAX_WIDTH = 2048


@jit
def _fold_norm_kernel(
    weight: tl.tensor, stride: tl.int64, bias: tl.tensor, gain: tl.tensor, offset: tl.tensor,
    pre_bias: tl.tensor, new_weight: tl.tensor, shift: tl.tensor, new_bias: tl.tensor, vectors: tl.int32,
    has_bias: tl.int32, has_gain: tl.int32, has_offset: tl.int32, has_pre_bias: tl.int32,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    width = vectors * 8
    column = tl.arange(0, BLOCK)
    inside = column < width
    await_inputs(PDL)
    weights = tl.load(weight + row * stride * 8 + column, inside, 0.0).to(tl.float32)
    scaled = weights * tl.load(gain + column, inside & (has_gain != 0), 1.0)
    offsets = tl.load(offset + column, inside & (has_offset != 0), 0.0)
    pre_biases = tl.load(pre_bias + column, inside & (has_pre_bias != 0), 0.0)
    old_bias = tl.load(bias + row, has_bias != 0, 0.0)
    centred = (scaled - tl.sum(scaled, 0) / width).to(new_weight.dtype.element_ty)
    tl.store(new_weight + row * width + column, centred, inside)
    tl.store(shift + row, tl.sum(centred.to(tl.float32) * pre_biases, 0))
    tl.store(new_bias + row, old_bias + tl.sum(weights * offsets, 0))


def fold_norm(
    weight: Tensor, bias: Tensor | None, gain: Tensor | None, offset: Tensor | None, pre_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (W', shift in fp32, b')."""
    outputs, width = weight.shape
    operands = (bias, (outputs,)), (gain, (width,)), (offset, (width,)), (pre_bias, (width,))
    if not dispatch.runs_kernel(weight, *operands) or width % 8 or width > MAX_WIDTH:
        return _reference(weight, bias, gain, offset, pre_bias)
    new_weight, new_bias = weight.new_empty(weight.shape), weight.new_empty(outputs)
    shift = weight.new_empty(outputs, dtype=torch.float32)
    dispatch.launch(
        _fold_norm_kernel, (outputs,), weight.device,
        *as_rows(weight, 8, weight), *(as_dense(vector, new_weight) for vector, _ in operands),
        new_weight, shift, new_bias, width // 8, *flags(*(vector is not None for vector, _ in operands)),
        BLOCK=MAX_WIDTH, num_warps=2,
    )  # fmt: skip
    return new_weight, shift, new_bias


def _reference(
    weight: Tensor, bias: Tensor | None, gain: Tensor | None, offset: Tensor | None, pre_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    scaled = wide if gain is None else wide * gain
    centred = (scaled - scaled.mean(1, keepdim=True)).to(weight.dtype).contiguous()

    def times(matrix: Tensor, vector: Tensor | None) -> Tensor:
        return wide.new_zeros(len(wide)) if vector is None else (matrix.to(wide.dtype) * vector).sum(1)

    new_bias = times(wide, offset) + (0 if bias is None else bias)
    return centred, times(centred, pre_bias).float(), new_bias.to(weight.dtype)
