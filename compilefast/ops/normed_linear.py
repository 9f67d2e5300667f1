"""linear(layer_norm(x + pre_bias)), with or without GEGLU, in one GEMM on the weights of `fold_norm`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, matmul
from compilefast.ops.geglu import geglu_reference
from compilefast.ops.matmul import Tiles

TILES = (
    Tiles(2, 256, 0, stages=3, cost=14.6),
    Tiles(2, 128, 32, stages=5, cost=10.2),
    Tiles(2, 128, 0, stages=6, cost=8.4),
    Tiles(1, 128, 32, stages=6, cost=5.7),
)
GEGLU_TILES = (Tiles(2, 256, 0, stages=4, cost=15.4), Tiles(2, 128, 0, stages=6, cost=8.8))


def normed_linear(
    x: Tensor, pre_bias: Tensor | None, eps: float, weight: Tensor, shift: Tensor, bias: Tensor
) -> Tensor:
    if not _fits(x, pre_bias, weight, bias, parts=1):
        return _reference(x, pre_bias, eps, weight, shift, bias)
    y = x.new_empty((*x.shape[:-1], len(weight)))
    matmul.launch(TILES, x, weight, bias, y, x_vector=pre_bias, weight_vector=shift, eps=eps)
    return y


def normed_linear_geglu(
    x: Tensor, pre_bias: Tensor | None, eps: float, weight: Tensor, shift: Tensor, bias: Tensor, keeps_x: bool
) -> Tensor:
    """With `keeps_x`, each row of the result is followed by that of `x`."""
    if not _fits(x, pre_bias, weight, bias, parts=2):
        y = geglu_reference(_reference(x, pre_bias, eps, weight, shift, bias))
        return torch.cat([y, x], -1) if keeps_x else y
    width, depth = len(weight) // 2, x.shape[-1]
    y = x.new_empty((*x.shape[:-1], width + depth * keeps_x))
    rows = y.view(-1, y.shape[-1])
    matmul.launch(
        GEGLU_TILES, x, weight, bias, rows[:, :width],
        x_vector=pre_bias, weight_vector=shift, eps=eps, copy=rows[:, width:] if keeps_x else None,
    )  # fmt: skip
    return y


def _fits(x: Tensor, pre_bias: Tensor | None, weight: Tensor, bias: Tensor, parts: int) -> bool:
    return (
        matmul.is_available(x.device)
        and matmul.fits_16_bits(x, weight, bias, parts)
        and dispatch.runs_kernel(x, (pre_bias, x.shape[-1:]))
    )


def _reference(
    x: Tensor, pre_bias: Tensor | None, eps: float, weight: Tensor, shift: Tensor, bias: Tensor
) -> Tensor:
    # The weight's rows sum to zero, so the norm's own centring changes nothing, and it brings `shift` along.
    total = x if pre_bias is None else x + pre_bias
    return F.linear(F.layer_norm(total, x.shape[-1:], eps=eps), weight, bias).contiguous()
