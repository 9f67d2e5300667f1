"""From what a program returns to tensors that are the caller's to keep."""

from collections.abc import Sequence

import torch
from torch import Tensor

from compilefast.runtime.buffers import allocate, copy_all
from compilefast.runtime.program import Program
from compilefast.torch_internals import storage_of


def copied_out(
    program: Program,
    values: list[Tensor],
    layout: torch.memory_format | None,
    lasting: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """If `lasting` is all the memory that outlives the run, any other is handed over without a copy."""
    result, outputs, copies = program.result, [], []
    taken = set(map(storage_of, lasting or ()))
    for value, spec, strides in zip(values, result.specs, result.strides, strict=False):
        if layout and not result.has_views:
            output = allocate(spec, layout)
        elif lasting is not None and storage_of(value) not in taken and _is_fit_to_give(value, strides):
            taken.add(storage_of(value))
            outputs.append(_as_callers_kind(value))
            continue
        else:
            output = torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device=spec.device)
        outputs.append(output)
        copies.append((output, value))
    copy_all([output for output, _ in copies], [value for _, value in copies])
    return [*outputs, *(value.clone() for value in values[len(outputs) :])]


def _as_callers_kind(value: Tensor) -> Tensor:
    """Programs run outside inference mode, and a caller inside it expects its own kind of tensor."""
    if value.is_inference() or not torch.is_inference_mode_enabled():
        return value.detach()
    return value.new_empty(0).set_(
        value.untyped_storage(), value.storage_offset(), value.shape, value.stride()
    )


def _is_fit_to_give(value: Tensor, strides: tuple[int, ...]) -> bool:
    return (
        value.stride() == strides
        and value.untyped_storage().nbytes() == value.nbytes
        and (torch.is_inference_mode_enabled() or not value.is_inference())
        and not (value.is_conj() or value.is_neg())
    )
