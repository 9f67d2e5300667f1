"""`fp8_linear` by PyTorch's own product with scales for rows and columns, and the rule for taking it."""

import sys
from collections.abc import Hashable

import torch
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.fp8.fp8_linear import fp8_linear
from compilefast.ops.operands import as_aligned

# The tiles of `fp8_linear` were chosen on layers whose narrower side is at most this.
WIDEST_TUNED = 1280

_declined: set[Hashable] = set()


def library_is_preferred(depth: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """PyTorch's product takes such scales only for a result in bf16, and its Windows builds lack it."""
    if dtype is not torch.bfloat16 or sys.platform == "win32" or not dispatch.card(device).has_warpgroup_mma:
        return False
    is_off = dispatch.why_off(dispatch.GluonKernel.FP8_MATMUL, device) is not None
    return is_off or min(depth, width) > WIDEST_TUNED


def scaled_mm_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """It accumulates in the tensor cores throughout, as `fp8_linear` does.

    cuBLAS has no kernel for some shapes, such as a short prompt's rows in a deep layer. Those go to ours.
    """
    problem = x.device, x.numel(), weight.shape, bias is None
    if problem not in _declined:
        try:
            rows = torch._scaled_mm(
                x.reshape(-1, x.shape[-1]),
                weight.t(),
                x_scales.reshape(-1, 1),
                weight_scales.reshape(1, -1),
                bias=None if bias is None else as_aligned(bias),
                out_dtype=dtype,
                use_fast_accum=True,
            )
            return rows.view(*x.shape[:-1], len(weight))
        except RuntimeError as error:
            if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                raise
            _declined.add(problem)
    return fp8_linear(x, x_scales, weight, weight_scales, bias, dtype)
