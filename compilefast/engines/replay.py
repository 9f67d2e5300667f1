"""From a program to a call's result, and to its writes to its arguments."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from compilefast.engines.fallback import Original
from compilefast.errors import Failed, Unsupported, is_ours, reason_of
from compilefast.graph.record import Recording
from compilefast.runtime.buffers import copy_all
from compilefast.runtime.call import Call
from compilefast.runtime.occasion import Occasion
from compilefast.runtime.program import Program
from compilefast.runtime.runner import Runner
from compilefast.runtime.weights import Weights
from compilefast.torch_internals import shares_storage


def run_first(
    runner: Runner,
    key: Hashable,
    record: Callable[[Call], Recording],
    weights: Weights,
    call: Call,
    original: Original,
    occasion: Occasion,
) -> Any:
    """If the original has run, it has passed. Its result is dropped, so that all calls give the same bits."""
    before, program = original.before or call, None
    try:
        program = runner.find(key, weights, before)  # made before memory ran out, say
        program = program or runner.add(key, record(before), weights, before, occasion)
        outputs = runner.run(program, weights, before if program.written_inputs else call, occasion)
    except Exception as error:
        # Remember a failure that would only recur, so that each step does not pay for it again.
        if is_ours(error) and not isinstance(error, torch.OutOfMemoryError):
            if program:
                runner.programs.remove(program)
            runner.programs.refuse(
                key, reason_of(error), type(error) if isinstance(error, Unsupported) else Failed
            )
        raise
    _require_separate_writes(program, weights, call)
    return deliver(program, outputs, weights, call, is_done=original.has_run)


def run_again(runner: Runner, program: Program, weights: Weights, call: Call, occasion: Occasion) -> Any:
    _require_separate_writes(program, weights, call)
    return deliver(program, runner.run(program, weights, call, occasion), weights, call, is_done=False)


def deliver(program: Program, outputs: list[Tensor], weights: Weights, call: Call, is_done: bool) -> Any:
    """The call's result, and its writes to its arguments, unless the original `is_done` with those."""
    returned, edits = program.result.build(outputs, [*program.binding.after(weights), *call.tensors])
    if not is_done and program.written_inputs:
        with torch.no_grad():
            copy_all([call.tensors[i] for i in program.written_inputs], outputs[len(program.result.specs) :])
    if not is_done and edits:
        call.edit(edits)
    return returned


def _require_separate_writes(program: Program, weights: Weights, call: Call) -> None:
    for index in program.written_inputs:
        if sum(shares_storage(call.tensors[index], other) for other in (*call.tensors, *weights.tensors)) > 1:
            raise Unsupported("an input that is written to shares its memory with another")
