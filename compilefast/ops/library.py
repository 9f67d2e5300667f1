"""cuDNN and cuBLAS calls in the form that the passes use, with channels last."""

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
    return _rows(residual).addmm_(_rows(x), weight.t()).view(residual.shape)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """GELU's tanh form of linear(x, weight, bias), in the epilogue of cuBLASLt's GEMM.

    Where cuBLASLt declines, ATen applies the same form afterwards. On the CPU it would apply the exact one.
    """
    if not x.is_cuda:
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")
    rows = torch.ops.aten._addmm_activation.default(bias, _rows(x), weight.t(), use_gelu=True)
    return rows.view(*x.shape[:-1], len(weight))


def linear_gelu_into(x: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
    """GELU's tanh form of `linear_into`, as in `linear_gelu`. It overwrites `residual` too."""
    if not x.is_cuda:
        return F.gelu(linear_into(x, weight, residual), approximate="tanh")
    rows = _rows(residual)
    torch.ops.aten._addmm_activation.out(rows, _rows(x), weight.t(), use_gelu=True, out=rows)
    return rows.view(residual.shape)


def up_projection(
    reduced: Tensor, up: Tensor, scale: float, bias: Tensor | None, earlier: Tensor | None
) -> Tensor:
    """scale * linear(reduced, up) in one GEMM, plus `bias` or else an `earlier` term, which it overwrites."""
    shape = (*reduced.shape[:-1], len(up))
    if bias is not None:
        return torch.addmm(bias, _rows(reduced), up.t(), alpha=scale).view(shape)
    rows = _rows(reduced.new_empty(shape) if earlier is None else earlier)
    return rows.addmm_(_rows(reduced), up.t(), beta=int(earlier is not None), alpha=scale).view(shape)


def running_sums(*biases: Tensor, out: Tensor | None = None) -> Tensor:
    """Row i is the sum of the first i + 1."""
    return torch.cumsum(torch.stack(biases), 0, out=out)


def scaled_weight(weight: Tensor, scale: Tensor) -> Tensor:
    """Rounded once: a scale without dimensions would first be rounded to the weight's dtype."""
    return torch.mul(weight, scale.view(1), out=torch.empty_like(weight))


def merged_weight(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """weight + scale * up @ down, for a linear layer or a convolution, with the inputs' dimension last."""
    weight, down = weight.movedim(1, -1), down.movedim(1, -1)
    return torch.addmm(weight.flatten(1), up.flatten(1), down.flatten(1), alpha=scale).view(weight.shape)


def in_e4m3_range(v: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """v [B, S, C] over the scale that fits each image's values to e4m3, and that scale for each query."""
    scales = peak_scales(v.flatten(1))[:, None]
    return (v / scales[..., None]).to(v.dtype), scales.expand(-1, queries)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])
