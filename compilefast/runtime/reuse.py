"""Which stages may be skipped: only those whose results are proven to hold from the previous call.

A write through `.data` moves no version counter, so nothing derived from weights is trusted beyond
one denoising loop. The evidence for "the same loop" is a timestep that lies later in the same tensor.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from compilefast.graph.nodes import Stage
from compilefast.runtime.call import Call
from compilefast.runtime.execution import Execution
from compilefast.runtime.weights import Weights
from compilefast.torch_internals import shares_storage, version_of


@dataclass(frozen=True)
class Visit:
    execution: Execution
    weights: Weights
    versions: list[int] | None
    timestep: Tensor
    conditioning: list[Tensor]  # held, so that nothing else can take their addresses
    conditioning_state: list[Any] | None


def describe_visit(execution: Execution, weights: Weights, call: Call, timestep: Any) -> Visit | None:
    if not isinstance(timestep, Tensor):
        return None
    held = [call.tensors[index].detach() for index in call.conditioning]
    versioned = not any(map(Tensor.is_inference, held))
    state = [(t.data_ptr(), t.stride(), version_of(t)) for t in held] if versioned else None
    return Visit(execution, weights, weights.versions(), timestep, held, state)


def continues(before: Any, timestep: Any) -> bool:
    return (
        isinstance(before, Tensor)
        and isinstance(timestep, Tensor)
        and shares_storage(timestep, before)
        and bool(timestep.storage_offset() > before.storage_offset())
    )


def first_stale_stage(before: Visit | None, now: Visit | None) -> Stage:
    if (
        before is None
        or now is None
        or now.execution is not before.execution
        or now.weights is not before.weights
        or now.versions is None
        or now.versions != before.versions
        or not continues(before.timestep, now.timestep)
    ):
        return Stage.WEIGHTS
    if now.conditioning_state is None or now.conditioning_state != before.conditioning_state:
        return Stage.CONDITIONING
    return Stage.STEP
