import torch.nn.functional as F
from torch import Tensor

MAX_KEYS = 80


def cross_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float) -> Tensor:
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2).contiguous()


def projected_cross_attention(
    x: Tensor, weight: Tensor, k: Tensor, v: Tensor, heads: int, scale: float
) -> Tensor:
    return cross_attention(F.linear(x, weight), k, v, heads, scale)
