"""cuDNN and cuBLAS calls in the form that the passes use: channels last, and no separate bias."""

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops.fp8.quantize import peak_scales


def conv(
    x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    """Convolve x [N, H, W, I] with weight [O, I, kh, kw]."""
    images = x.contiguous().permute(0, 3, 1, 2)
    return F.conv2d(images, weight, None, stride, padding, dilation, groups).permute(0, 2, 3, 1)


def torch_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> Tensor:
    return F.group_norm(x.movedim(-1, 1), groups, weight, bias, eps).movedim(1, -1)


def linear_into(x: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
    """residual + linear(x, weight) in one GEMM. It overwrites `residual`, which must have no later use."""
    rows = residual.reshape(-1, residual.shape[-1])
    return rows.addmm_(x.reshape(-1, x.shape[-1]), weight.t()).view(residual.shape)


def merged_weight(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """weight + scale * up @ down, for a linear layer or a convolution, with the inputs' dimension last."""
    weight, down = weight.movedim(1, -1), down.movedim(1, -1)
    return torch.addmm(weight.flatten(1), up.flatten(1), down.flatten(1), alpha=scale).view(weight.shape)


def in_e4m3_range(v: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """v [B, S, C] over the scale that fits each image's values to e4m3, and that scale for each query."""
    scales = peak_scales(v.flatten(1))[:, None]
    return (v / scales[..., None]).to(v.dtype), scales.expand(-1, queries)
