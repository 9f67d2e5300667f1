"""`conv_gemm` by cuDNN or cuBLAS, followed by a pass that adds and measures. It is the reference too."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import library
from compilefast.ops.conv.patches import patches
from compilefast.ops.conv.upsample_conv import interleave_phases
from compilefast.ops.norm import moments


class Operands(NamedTuple):
    """The arguments of `conv_gemm`, for the passes too."""

    x: Any
    weight: Any
    bias: Any
    shift: Any = None
    residual: Any = None
    head: Any = None
    tail: Any = None
    shortcut: Any = None
    scales: Any = None


def by_libraries(given: Operands) -> tuple[Tensor, Tensor]:
    x, weight, bias, shift, residual, head, tail, shortcut, scales = given
    if scales is not None:
        x, weight = x.to(scales.dtype), weight.to(scales.dtype) * scales[:, None, None, None]
    if takes_patches(x, weight):
        y = F.linear(patches(x), weight.permute(0, 3, 1, 2).flatten(1)).to(bias.dtype)
    else:
        y = library.conv(x, weight.permute(0, 3, 1, 2), [1, 1], [1, 1], [1, 1], 1).to(bias.dtype)
    if weight.shape[1] == 2:
        y = interleave_phases(y)
    if head is not None:
        projected = F.linear(head, shortcut[:, : head.shape[-1]])
        if tail is not None:
            projected = library.linear_into(tail, shortcut[:, head.shape[-1] :], projected)
        residual = projected if residual is None else residual + projected
    return moments.measure(y, bias, shift, residual)


def takes_patches(x: Tensor, weight: Tensor) -> bool:
    is_as_stored = weight.shape[1] == 3 and weight.stride(2) == 1 and weight.stride(3) == 9
    return is_as_stored and x.shape[:3].numel() <= len(weight)
