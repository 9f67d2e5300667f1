import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops.bias_residual import bias_residual


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    pre_bias: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    if shift is not None:
        shift = shift.reshape(shift.shape[0], *[1] * (x.ndim - 2), x.shape[-1])
    y = F.group_norm(bias_residual(x, pre_bias, shift).movedim(-1, 1), groups, weight, bias, eps)
    return (F.silu(y) if silu else y).movedim(1, -1).contiguous()


def skip_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    pre_bias: Tensor | None = None,
    residual: Tensor | None = None,
    tail: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    total = bias_residual(x, pre_bias, residual)
    if tail is not None:
        total = torch.cat([total, tail], -1).contiguous()
    return group_norm(total, weight, bias, groups, eps, silu), total
