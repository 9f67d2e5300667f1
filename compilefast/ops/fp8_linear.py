"""Linear layers on e4m3 operands, each given as (values, scales) like the result of `quantize_rows`.

GEGLU's result has a scale for each `GROUP` values of a row, since a tile sees no more of the row.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import fp8, fp8_linear_kernel, matmul
from compilefast.ops.fp8_linear_kernel import GROUP
from compilefast.ops.geglu import geglu_reference
from compilefast.ops.matmul import Tiles
from compilefast.ops.operands import MAX_TMA_ROWS, cdiv

TILES = (Tiles(128, 32, stages=5, cost=10.2), Tiles(64, 16, stages=7, cost=6.5))
GEGLU_TILES = (Tiles(2 * GROUP, 0, stages=4),)


def fp8_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    y = x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    if not _fits(x, y):
        return y.copy_(_product(x, x_scales, weight, weight_scales, bias))
    _launch(x, x_scales, weight, weight_scales, bias, y)
    return y


def fp8_linear_into(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, stream: Tensor
) -> Tensor:
    """As `linear_into`: it overwrites `stream`, which must have no later use."""
    if not _fits(x, stream) or not stream.is_contiguous() or stream.data_ptr() % 16:
        return (stream + _product(x, x_scales, weight, weight_scales, None)).to(stream.dtype).contiguous()
    _launch(x, x_scales, weight, weight_scales, None, stream, accumulates=True)
    return stream


def fp8_linear_geglu(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns (values, scales). `dtype` is the model's."""
    rows, width = x.shape[:-1], len(weight) // 2
    groups = cdiv(width, GROUP)
    if not _fits(x, x.new_empty(width, dtype=dtype)):
        y = geglu_reference(_product(x, x_scales, weight, weight_scales, bias))
        values, scales = fp8.quantize_rows_reference(
            F.pad(y, (0, -width % GROUP)).unflatten(-1, (groups, GROUP))
        )
        return values.flatten(-2)[..., :width].contiguous(), scales
    y, y_scales = x.new_empty((*rows, width)), x.new_empty((*rows, groups), dtype=torch.float32)
    _launch(x, x_scales, weight, weight_scales, bias, y, y_scales)
    return y, y_scales


def _fits(x: Tensor, like_y: Tensor) -> bool:
    depth = x.shape[-1]
    return fp8.runs_kernel(like_y) and depth % fp8.ALIGNMENT == 0 and 0 < x.numel() <= MAX_TMA_ROWS * depth


def _launch(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, y: Tensor,
    y_scales: Tensor | None = None, accumulates: bool = False,
) -> None:  # fmt: skip
    if matmul.is_available(x.device):
        choices = TILES if y_scales is None else GEGLU_TILES
        matmul.launch(choices, x, x_scales, weight, weight_scales, bias, y, y_scales, accumulates)
    else:
        fp8_linear_kernel.launch(
            x, x_scales, weight, weight_scales, bias, y if accumulates else None, y, y_scales
        )


def _product(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None
) -> Tensor:
    is_grouped = x_scales.ndim == x.ndim
    scales = x_scales.repeat_interleave(GROUP, -1)[..., : x.shape[-1]] if is_grouped else x_scales[..., None]
    product = F.linear(x.float() * scales, weight.float() * weight_scales[:, None])
    return product if bias is None else product + bias
