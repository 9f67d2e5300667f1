"""Run a function once, for real, and keep what a replay of it needs."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from compilefast.errors import Unsupported, is_ours
from compilefast.graph.nodes import Spec, Stage, erase_dead_nodes, spec
from compilefast.graph.recorder import Recorder
from compilefast.graph.result import Place, Result, take_apart
from compilefast.graph.routine import Routine

Condition = Callable[[list[Tensor]], bool]


@dataclass(frozen=True)
class Recording:
    """The graph takes weights, inputs and literals, and returns the result's tensors, then the new
    values of the inputs that the function wrote to."""

    graph: Graph
    literals: list[Tensor]
    result: Result
    written_inputs: list[int]
    conditions: list[Condition]  # on what the graph takes. It stands for a call only if all hold.
    scales: Tensor | None = None  # its last weight, if the module has scales
    is_pinned: bool = False  # whether it holds for no other values of those
    edits_containers: bool = False  # the lists and dicts among its arguments


def record(function: Callable[..., Any], weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> Recording:
    """Record `function(*inputs)`. It leaves weights, inputs and random state as they were."""
    recorder, returned, copies = run_recorded(function, weights, inputs)
    result, outputs = _describe_result(recorder, returned, [*weights, *copies])
    input_memories = [recorder.find(copy).memory for copy in copies]
    written = [index for index, memory in enumerate(input_memories) if memory.node.op != "placeholder"]
    conditions = _conditions(recorder)
    output = recorder.graph.output([*outputs, *(input_memories[index].node for index in written)])
    output.meta["strides"] = result.strides
    erase_dead_nodes(recorder.graph)
    return Recording(recorder.graph, recorder.literals, result, written, conditions)


def run_recorded(
    function: Callable[..., Any], weights: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Recorder, Any, list[Tensor]]:
    """Returns the recorder, the function's result, and the copies of the inputs that it was given."""
    recorder = Recorder()
    with torch.inference_mode():
        # Copies tell apart a tensor that is passed twice, and take any writes.
        copies = list(map(exact_copy, inputs))
        recorder.add_placeholders(weights, Stage.WEIGHTS)
        recorder.add_placeholders(copies, Stage.STEP)
        try:
            returned = torch.compiler.disable(recorder.run)(function, copies)
        except Exception as error:
            if not (recorder.refusal and is_ours(error)):  # else it came of the values that were made up
                raise
    if recorder.refusal:
        raise Unsupported(recorder.refusal)
    return recorder, returned, copies


def exact_copy(tensor: Tensor) -> Tensor:
    """With the same strides, gaps and overlaps included, so that the same ops on it are views."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return flat.clone().as_strided(tensor.shape, tensor.stride())


def _describe_result(recorder: Recorder, returned: Any, given: list[Tensor]) -> tuple[Result, list[Node]]:
    skeleton, parts = take_apart(returned)
    tensors = [part for part in parts if isinstance(part, Tensor)]
    owners = {id(recorder.find(tensor).memory): index - len(given) for index, tensor in enumerate(given)}
    users = Counter(id(recorder.find(tensor).memory) for tensor in tensors)
    outputs: list[tuple[Node, tuple[int, ...]]] = []

    def place_of(tensor: Tensor) -> Place:
        memory = recorder.find(tensor).memory
        if id(memory) not in owners:
            is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
            if users[id(memory)] == 1 and is_dense:
                outputs.append((recorder.node_of(tensor), tensor.stride()))
                return Place(len(outputs) - 1)
            owners[id(memory)] = len(outputs)
            outputs.append((memory.node, memory.strides))
        if not recorder.find(tensor).steps:
            return Place(owners[id(memory)])
        if tensor.dtype != spec(memory.node).dtype or tensor.is_conj() or tensor.is_neg():
            raise Unsupported("an output reads another tensor's memory as other numbers")
        offset = int(tensor.storage_offset()) - memory.offset
        return Place(owners[id(memory)], (tuple(tensor.shape), tensor.stride(), offset))

    parts = [place_of(part) if isinstance(part, Tensor) else part for part in parts]
    specs: list[Spec] = [spec(node) for node, _ in outputs]
    return Result(skeleton, parts, specs, [strides for _, strides in outputs]), [node for node, _ in outputs]


def _conditions(recorder: Recorder) -> list[Condition]:
    """In the order of the call, since a read may be valid only after the earlier ones' answers."""
    positions = {
        node: index for index, node in enumerate(n for n in recorder.graph.nodes if n.op == "placeholder")
    }
    reads: list[Condition] = [
        functools.partial(_reads_as, Routine([], positions, (), [node]), value)
        for node, value in recorder.reads.values()
    ]
    return [functools.partial(_are_alive, recorder.outsiders), *reads] if recorder.outsiders else reads


def _reads_as(read: Routine, value: Any, tensors: list[Tensor]) -> bool:
    return bool(read(tensors) == [value])


def _are_alive(outsiders: list[weakref.ref[Tensor]], _: list[Tensor]) -> bool:
    """One that has died was replaced, wherever the function had it from."""
    return all(reference() is not None for reference in outsiders)
