import torch.nn.functional as F
from torch import Tensor

from compilefast.ops.bias_residual import bias_residual


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, pre_bias: Tensor | None = None
) -> Tensor:
    return skip_layer_norm(x, weight, bias, eps, pre_bias)[0]


def skip_layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    pre_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    total = bias_residual(x, pre_bias, residual)
    return F.layer_norm(total, total.shape[-1:], weight, bias, eps), total
