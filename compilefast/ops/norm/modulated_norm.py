"""total = x + gate * branch;  y = norm(total) * (1 + scale) + shift, in one pass over the tokens.

`Residual` and `Norm` have the full formulas. The ops take their fields in a row, compute in fp32 whatever
the operands' dtypes, and round once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import fp8
from compilefast.ops.fp8.quantize import quantize_rows_reference
from compilefast.ops.norm.modulated_norm_kernel import Norm, Residual, fits, launch

__all__ = [
    "Norm",
    "Residual",
    "fp8_modulated_norm",
    "fp8_residual_norm",
    "gated_residual",
    "modulated_norm",
    "residual_and_norm",
    "residual_norm",
]


def gated_residual(x: Tensor, dtype: torch.dtype, *fields: Any) -> Tensor:
    residual = Residual(*fields)
    if not fits(x, residual, Norm()):
        return _total(x, residual).to(dtype).contiguous()
    total = x.new_empty(x.shape, dtype=dtype)
    launch(x, residual, Norm(), total, None, None)
    return total


def modulated_norm(x: Tensor, dtype: torch.dtype, *fields: Any) -> Tensor:
    return _normalize(x, dtype, Residual(), Norm(*fields), quantizes=False)[0]


def residual_norm(x: Tensor, dtype: torch.dtype, *fields: Any) -> tuple[Tensor, ...]:
    """Returns (y, total)."""
    return _normalize(x, dtype, *residual_and_norm(*fields), quantizes=False)


def fp8_modulated_norm(x: Tensor, dtype: torch.dtype, *fields: Any) -> tuple[Tensor, ...]:
    """Returns y as `quantize_rows` does: (values, scales)."""
    return _normalize(x, dtype, Residual(), Norm(*fields), quantizes=True)


def fp8_residual_norm(x: Tensor, dtype: torch.dtype, *fields: Any) -> tuple[Tensor, ...]:
    """Returns (values, scales, total)."""
    return _normalize(x, dtype, *residual_and_norm(*fields), quantizes=True)


def residual_and_norm(*fields: Any) -> tuple[Residual, Norm]:
    count = len(Residual._fields)
    return Residual(*fields[:count]), Norm(*fields[count:])


def _normalize(
    x: Tensor, dtype: torch.dtype, residual: Residual, norm: Norm, quantizes: bool
) -> tuple[Tensor, ...]:
    adds = residual.branch is not None
    if not fits(x, residual, norm) or (quantizes and not fp8.runs_kernel(x)):
        wide = _total(x, residual) if adds else _widened(x)
        normed = _normed(wide, norm)
        results = quantize_rows_reference(normed) if quantizes else (normed.to(dtype).contiguous(),)
        return (*results, wide.to(dtype).contiguous()) if adds else results
    y = x.new_empty(x.shape, dtype=fp8.E4M3 if quantizes else dtype)
    scales = x.new_empty(x.shape[:-1], dtype=torch.float32) if quantizes else None
    total = x.new_empty(x.shape, dtype=dtype) if adds else None
    launch(x, residual, norm, total, y, scales)
    return tuple(result for result in (y, scales, total) if result is not None)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _with_table(operand: Tensor, table: Tensor | None) -> Tensor:
    return _widened(operand) if table is None else _widened(operand) + table


def _total(x: Tensor, residual: Residual) -> Tensor:
    update = _widened(residual.branch)
    if residual.branch_eps is not None:
        update = _normed(update, Norm(eps=residual.branch_eps))
    if residual.branch_weight is not None:
        update = update * residual.branch_weight
    if residual.gate is not None:
        gate = _with_table(residual.gate, residual.gate_table)
        update = update * (gate.tanh() if residual.tanh else gate)
    return x + update


def _normed(x: Tensor, norm: Norm) -> Tensor:
    y = (F.layer_norm if norm.centred else F.rms_norm)(x, x.shape[-1:], eps=norm.eps)
    if norm.weight is not None:
        y = y * norm.weight
    if norm.bias is not None:
        y = y + norm.bias
    if norm.scale is not None:
        y = y * (norm.scale_offset + _with_table(norm.scale, norm.scale_table))
    return y if norm.shift is None else y + _with_table(norm.shift, norm.shift_table)
