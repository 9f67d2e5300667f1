"""Split a graph by what each node depends on, into functions that share one list of tensors.

The list holds the graph's placeholders, then the constants, then one slot for each value that a
stage hands to a later one. A stage copies into its slots, so their addresses never change.

Where some inputs arrive late, the step's *opening* is the part that does without them. It always
runs right before the rest, so its results join the list with no copy.
"""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from compilefast.graph.nodes import Spec, Stage, aten, depending_on, latest_input_stage, op_name, spec, stage
from compilefast.graph.routine import Routine

StageFunction = Callable[[list[Tensor]], list[Tensor]]

_VIEWS = frozenset(
    (
        aten.reshape.default,
        aten.permute.default,
        aten.slice.Tensor,
        aten.select.int,
        aten.expand.default,
        aten.t.default,
        aten.chunk.default,
        aten.split.Tensor,
    )
)


@dataclass(frozen=True)
class Stages:
    constants: StageFunction  # returns the constants
    functions: dict[Stage, StageFunction]  # the others that have work to do; the last returns the outputs
    opening: StageFunction | None
    slots: list[Spec]
    step_ops: dict[str, int]
    on_one_gpu: bool

    def run(self, tensors: list[Tensor], first: Stage) -> list[Tensor]:
        for which, function in self.functions.items():
            if which is Stage.STEP and self.opening:
                tensors = [*tensors, *self.opening(tensors)]
            if which >= first:
                outputs = function(tensors)
        return outputs


def split(graph: Graph, kept: Collection[Stage], late: Collection[Node] = ()) -> Stages:
    """Stages that are not `kept` between calls run as part of the step."""
    nodes = list(_in_running_order(graph))
    output = nodes.pop()
    for node in nodes:
        found = latest_input_stage(node)
        node.meta["stage"] = found if found is Stage.CONSTANT or found in kept else Stage.STEP
    output.meta["stage"] = Stage.STEP

    work = [node for node in nodes if node.op == "call_function" and not _is_view(node)]
    handed_on = [node for node in work if spec(node) and any(stage(r) > stage(node) for r in _readers(node))]
    constants = [node for node in handed_on if stage(node) is Stage.CONSTANT]
    slots = [node for node in handed_on if stage(node) is not Stage.CONSTANT]
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    positions = {node: index for index, node in enumerate([*placeholders, *constants, *slots])}

    def function_for(which: Stage, returned: Any) -> StageFunction:
        return Routine([node for node in work if stage(node) is which], positions, set(slots), returned)

    busy = {stage(node) for node in slots}
    functions = {which: function_for(which, []) for which in sorted(busy)}
    step = [node for node in work if stage(node) is Stage.STEP]
    opening, functions[Stage.STEP] = _divide_step(step, depending_on(late, nodes), positions, output)
    return Stages(
        constants=function_for(Stage.CONSTANT, constants),
        functions=functions,
        opening=opening,
        slots=[spec(node) for node in slots],
        step_ops=dict(Counter(op_name(node) for node in step if node.target is not operator.getitem)),
        on_one_gpu=_on_one_gpu([node for node in work if stage(node) is not Stage.CONSTANT]),
    )


def _divide_step(
    step: list[Node], waiting: set[Node], positions: dict[Node, int], output: Node
) -> tuple[Routine | None, Routine]:
    """The opening and the rest."""
    returned: Any = output.args[0]
    early = [node for node in step if node not in waiting]
    if not waiting or not early:
        return None, Routine(step, positions, (), returned)
    readers = waiting | {output}
    passed = [node for node in early if spec(node) and not readers.isdisjoint(_readers(node))]
    joined = positions | {node: len(positions) + index for index, node in enumerate(passed)}
    rest = [node for node in step if node in waiting]
    return Routine(early, positions, (), passed), Routine(rest, joined, (), returned)


def _in_running_order(graph: Graph) -> Iterator[Node]:
    """The graph's order, with work on weights moved to its first use: passes insert that anywhere."""
    done: set[Node] = set()
    for root in graph.nodes:
        pending = [root] if root.op == "output" or stage(root) > Stage.WEIGHTS else []
        while pending:
            if missing := [source for source in pending[-1].all_input_nodes if source not in done]:
                pending.extend(reversed(missing))
            elif (node := pending.pop()) not in done:
                done.add(node)
                yield node


def _is_view(node: Node) -> bool:
    """Views cost nothing, so each stage takes its own. A kept one would pin a weight's old memory."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return source.target in _VIEWS


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if _is_view(user) else (user,)


def _on_one_gpu(work: list[Node]) -> bool:
    """Whether a CUDA graph can hold it. A constant scalar on the host is baked into its kernel."""
    touched = {source for node in work for source in (node, *node.all_input_nodes) if spec(source)}
    devices = {spec(node).device for node in touched if spec(node).shape or stage(node) is not Stage.CONSTANT}
    return len(devices) == 1 and devices.pop().type == "cuda"
