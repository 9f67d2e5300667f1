"""Blocks that are alike are recorded once. Each call of one is a single node, until the passes have run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from compilefast.graph.errands import as_errand
from compilefast.graph.nodes import Spec, Stage, arguments, aten, erase_dead_nodes, latest_input_stage, stage
from compilefast.graph.record import run_recorded
from compilefast.graph.recorder import Recorder
from compilefast.graph.result import put_together, take_apart
from compilefast.graph.stages import in_running_order
from compilefast.torch_internals import OpOverload, QuickGraph


@dataclass(frozen=True)
class _Output:
    spec: Spec
    strides: tuple[int, ...]
    is_shared: bool  # Its memory is another output's too, which the calling graph is not told.


@dataclass(frozen=True)
class _Given:
    index: int


@dataclass(frozen=True, eq=False)
class Block:
    """Its graph takes a block's weights and inputs."""

    graph: Graph
    skeleton: bytes
    parts: list[Any]
    __name__ = "block"

    def __call__(self, *tensors: Tensor) -> Any:
        raise NotImplementedError("a block is written out before its graph runs")


def record_block(
    function: Callable[..., Any], weights: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Block | None:
    """None unless all that it does is to make new floating-point tensors."""
    recorder, returned, copies = run_recorded(function, weights, inputs)
    given = [recorder.find(tensor).memory for tensor in (*weights, *copies)]
    if recorder.reads or recorder.literals or any(memory.node.op != "placeholder" for memory in given):
        return None
    skeleton, parts = take_apart(returned)
    passed_on = {id(copy): _Given(len(weights) + index) for index, copy in enumerate(copies)}
    made = [part for part in parts if isinstance(part, Tensor) and id(part) not in passed_on]
    memories = [id(recorder.find(tensor).memory) for tensor in made]
    if not set(map(id, given)).isdisjoint(memories) or not all(map(Tensor.is_floating_point, made)):
        return None
    recorder.graph.output([recorder.node_of(tensor) for tensor in made])
    erase_dead_nodes(recorder.graph)
    outputs = {
        id(tensor): _Output(Spec.of(tensor), tensor.stride(), memories.count(memory) > 1)
        for tensor, memory in zip(made, memories, strict=True)
    }
    return Block(recorder.graph, skeleton, [(passed_on | outputs).get(id(part), part) for part in parts])


@as_errand
def call_block(recorder: Recorder, block: Block, tensors: Sequence[Tensor], is_whole: bool = True) -> Any:
    """Write the call down without making it. The result holds zeros, on which a recording cannot depend.

    Unless it `is_whole`, each of the block's ops is written down, and the passes see across its ends.
    """
    outputs = [part for part in block.parts if isinstance(part, _Output)]
    with recorder.paused():
        made = [
            torch.empty_strided(spec.shape, each.strides, dtype=spec.dtype, device=spec.device).fill_(0)
            for each in outputs
            for spec in [each.spec]
        ]
    is_writable = [not each.is_shared for each in outputs]
    if is_whole:
        recorder.note_call(block, tensors, made, {}, is_writable)
    else:
        recorder.note_graph(block.graph, tensors, made, is_writable)
    remaining = iter(made)
    parts = [
        next(remaining)
        if isinstance(part, _Output)
        else tensors[part.index]
        if isinstance(part, _Given)
        else part
        for part in block.parts
    ]
    return put_together(block.skeleton, parts)


def at_stages(block: Block, stages: Sequence[Stage]) -> Graph:
    """A copy of the block's graph, for weights and inputs of these stages."""
    graph = QuickGraph()
    copies: dict[Node, Node] = {}
    given = iter(stages)
    for node in block.graph.nodes:
        copy = copies[node] = _copy(graph, node, copies)
        if node.op != "output":
            copy.meta["stage"] = next(given) if node.op == "placeholder" else latest_input_stage(copy)
            copy.meta["is_conditioning"] = node.op == "placeholder" and stage(copy) is Stage.CONDITIONING
    return graph


def write_out(graph: Graph, bodies: dict[Node, Graph]) -> None:
    """Put each of these calls' graphs in its place. What several make from the same inputs is made once."""
    shared: dict[tuple[Node, ...], Node] = {}
    for call, body in bodies.items():
        copies: dict[Node, Any] = dict(zip(body.find_nodes(op="placeholder"), call.args, strict=True))
        *nodes, output = (node for node in in_running_order(body) if node.op != "placeholder")
        with graph.inserting_before(call):
            for node in nodes:
                identity = node, *map(copies.__getitem__, node.all_input_nodes)
                copy = shared.get(identity) or _copy(graph, node, copies)  # type: ignore[arg-type]
                copies[node] = copy
                # What a product has made may be overwritten by the next.
                if isinstance(node.target, OpOverload) and node.target is not aten.linear.default:
                    shared[identity] = copy  # type: ignore[index]
        for result in list(call.users):
            result.replace_all_uses_with(copies[arguments(output)[0][arguments(result)[1]]])
            graph.erase_node(result)
        graph.erase_node(call)
    erase_dead_nodes(graph)
    # A pass may have counted on a value being made anew at each step, so nothing is hoisted any further.
    for node in graph.nodes:
        node.meta["least_stage"] = node.meta.get("stage", Stage.CONSTANT)


def _copy(graph: Graph, node: Node, copies: dict[Node, Any]) -> Node:
    args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)  # type: ignore[arg-type, misc]
    copy = graph.create_node(node.op, node.target, args, kwargs)
    copy.meta.update(node.meta)
    return copy
