"""Blocks that are alike are recorded once. Each call of one is a single node, until it is written out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from compilefast.graph.errands import as_errand
from compilefast.graph.nodes import Spec, erase_dead_nodes
from compilefast.graph.record import run_recorded
from compilefast.graph.recorder import Recorder
from compilefast.graph.result import put_together, take_apart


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
    stays_whole: bool  # for all of the passes
    __name__ = "block"

    def __call__(self, *tensors: Tensor) -> Any:
        raise NotImplementedError("a block is written out before its graph runs")


def record_block(
    function: Callable[..., Any], weights: Sequence[Tensor], inputs: Sequence[Tensor], stays_whole: bool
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
    parts = [(passed_on | outputs).get(id(part), part) for part in parts]
    return Block(recorder.graph, skeleton, parts, stays_whole)


@as_errand
def call_block(recorder: Recorder, block: Block, tensors: Sequence[Tensor]) -> Any:
    """Write the call down without making it. The result holds zeros, on which a recording cannot depend."""
    outputs = [part for part in block.parts if isinstance(part, _Output)]
    with recorder.paused():
        made = [
            torch.empty_strided(spec.shape, each.strides, dtype=spec.dtype, device=spec.device).fill_(0)
            for each in outputs
            for spec in [each.spec]
        ]
    recorder.note_call(block, tensors, made, {}, [not each.is_shared for each in outputs])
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
