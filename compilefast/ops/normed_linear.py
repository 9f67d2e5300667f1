"""linear(layer_norm(x + pre_bias)), with or without GEGLU, in one GEMM on the weights of `fold_norm`.

The rows of those weights sum to zero, so they give the same result after a LayerNorm with no parameters,
which serves where the kernel does not.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, matmul
from compilefast.ops.layer_norm import layer_norm
from compilefast.ops.linear_geglu import linear_geglu
from compilefast.ops.matmul import Tiles
from compilefast.ops.operands import cdiv

TILES = (Tiles(128, 32, stages=5, cost=10), Tiles(128, 0, stages=6, cost=8))
GEGLU_TILES = (Tiles(256, 0, stages=4),)
MIN_GEGLU_WAVES = 4


def normed_linear(
    x: Tensor, pre_bias: Tensor | None, eps: float, weight: Tensor, shift: Tensor, bias: Tensor
) -> Tensor:
    if not _fits(x, pre_bias, weight, bias, parts=1):
        return F.linear(layer_norm(x, None, None, eps, pre_bias), weight, bias).contiguous()
    y = x.new_empty((*x.shape[:-1], len(weight)))
    matmul.launch(TILES, x, weight, bias, y, x_vector=pre_bias, weight_vector=shift, eps=eps)
    return y


def normed_linear_geglu(
    x: Tensor, pre_bias: Tensor | None, eps: float, weight: Tensor, shift: Tensor, bias: Tensor, keeps_x: bool
) -> Tensor:
    """With `keeps_x`, each row of the result is followed by that of `x`."""
    width, depth = len(weight) // 2, x.shape[-1]

    def apart() -> Tensor:
        y = linear_geglu(layer_norm(x, None, None, eps, pre_bias), weight, bias)
        return torch.cat([y, x], -1) if keeps_x else y

    if not _fits(x, pre_bias, weight, bias, parts=2):
        return apart()
    if dispatch.is_precompiling():
        apart()  # Another size may go either way.
    elif not keeps_x and not fuses_geglu(x.numel() // depth, width, x.device):
        return apart()
    y = x.new_empty((*x.shape[:-1], width + depth * keeps_x))
    rows = y.view(-1, y.shape[-1])
    matmul.launch(
        GEGLU_TILES, x, weight, bias, rows[:, :width],
        x_vector=pre_bias, weight_vector=shift, eps=eps, copy=rows[:, width:] if keeps_x else None,
    )  # fmt: skip
    return y


def fuses_geglu(rows: int, width: int, device: torch.device) -> bool:
    """Measuring the rows slows a tile, so it beats a LayerNorm kernel only where several tiles share that."""
    multiprocessors = dispatch.card(device).multiprocessors
    tiles = cdiv(rows, matmul.TILE_ROWS) * cdiv(width, GEGLU_TILES[0].main // 2)
    return matmul.keeps_rows(rows, multiprocessors) and tiles >= MIN_GEGLU_WAVES * multiprocessors


def _fits(x: Tensor, pre_bias: Tensor | None, weight: Tensor, bias: Tensor, parts: int) -> bool:
    return (
        matmul.is_available(x.device)
        and matmul.fits_16_bits(x, weight, bias, parts)
        and dispatch.runs_kernel(x, (pre_bias, x.shape[-1:]))
    )
