"""cuBLAS products that write or read one stream's tokens of a joint sequence [B, L, C], where they lie."""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_TOKENS = 1024  # Fewer are copied together, since one image's product would leave much of a GPU idle.


def linear_to_tokens(
    x: Tensor, weight: Tensor, bias: Tensor | None, joint: Tensor | None, start: int, tokens: int
) -> Tensor:
    """`joint`, with linear(x, weight, bias) written over its tokens from `start` on.

    Without one, it makes one of that many `tokens`, and leaves the others unwritten.
    """
    joint = x.new_empty(len(x), tokens, len(weight)) if joint is None else joint
    for rows, outputs in zip(x, joint[:, start : start + x.shape[1]], strict=True):
        if bias is None:
            torch.mm(rows, weight.t(), out=outputs)
        else:
            torch.addmm(bias, rows, weight.t(), out=outputs)
    return joint


def linear_of_tokens(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """linear(x, weight, bias), where x is some of each image's tokens, and so not one matrix.

    PyTorch would add the bias in a second pass over the result.
    """
    if x.shape[1] < MIN_TOKENS or x.is_contiguous():
        return F.linear(x.contiguous(), weight, bias)
    return linear_to_tokens(x, weight, bias, None, 0, x.shape[1])
