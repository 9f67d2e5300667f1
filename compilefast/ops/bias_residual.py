import torch
from torch import Tensor


def bias_residual(x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    total = x
    for term in (bias, residual):
        if term is not None:
            total = total + term
    return x.clone(memory_format=torch.contiguous_format) if total is x else total.contiguous()
