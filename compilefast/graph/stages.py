"""Split a graph into segments that can be run or skipped, and that share one list of tensors.

The list holds the graph's placeholders, then the constants, then the slots, then what one segment of
the step hands to the next. A slot is for a value that outlives the call. Its segment copies into it,
so its address never changes.

| segments | one for | is skipped |
|---|---|---|
| weights | all that depends on weights alone, and one for what is as lasting | while its slots hold that |
| conditioning | each set of conditioning inputs that something depends on | the same |
| step | each `Depth`, before and after the late inputs | if deep, at a cached step; if tabled, when found |

A pause is a segment of the step by itself, and divides the others.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    Spec,
    Stage,
    aten,
    depending_on,
    has_effects,
    latest_input_stage,
    op_name,
    spec,
    stage,
)
from compilefast.graph.pauses import is_pause
from compilefast.graph.recipes import recipes_of
from compilefast.graph.routine import Routine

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


def cached(features: Tensor) -> Tensor:
    """A node that calls this stands for a value that a later step may use again."""
    return features


def tabled(row: Tensor) -> Tensor:
    """A node that calls this stands for a value that may be looked up by the timestep."""
    return row


class Depth(IntEnum):
    TABLED = -1  # needed for a value that can be looked up
    BEFORE = 0
    DEEP = 1  # needed for nothing but the cached features
    AFTER = 2


class Label(NamedTuple):
    """What the nodes of a segment have in common. In sorted order, each comes after all that it reads."""

    stage: Stage
    breadth: int = 0  # only sorts: what reads more comes later
    reads: tuple[int, ...] = ()  # the conditioning inputs that it depends on
    is_late: bool = False
    depth: Depth = Depth.BEFORE
    piece: int = 0  # odd for a pause


DERIVED = Label(Stage.WEIGHTS)  # of the segment that makes the derived weights


@dataclass(frozen=True, eq=False)
class Segment:
    label: Label
    routine: Routine
    slots: list[int]  # that it fills, by their numbers
    results: slice  # where in the list its return values go
    specs: list[Spec]  # of those

    def __call__(self, tensors: list[Any]) -> list[Tensor]:
        results = self.routine(tensors)
        if self.is_pause:  # They are someone else's, and later segments may write to their operands.
            results = [each.clone(memory_format=torch.contiguous_format) for each in results]
        tensors[self.results] = results
        return results

    @property
    def is_pause(self) -> bool:
        return self.label.piece % 2 == 1


@dataclass(frozen=True)
class Stages:
    constants: Routine  # returns the constants
    segments: list[Segment]  # the last returns the outputs
    table_row: Routine | None  # returns what the tabled segment stores
    slots: list[Spec]
    recipes: list[bytes]  # for each slot
    step_ops: dict[str, int]
    on_one_gpu: bool
    read_directly: frozenset[int]  # the weights that some segment reads, other than that for derived ones

    @property
    def has_opening(self) -> bool:
        """Whether some of the step can start before the late inputs have come."""
        return len({each.label.is_late for each in self.segments if each.label.stage is Stage.STEP}) == 2

    def with_room(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The list that the segments work on, from placeholders, constants and slots."""
        return [*tensors, *[None] * (self.segments[-1].results.stop - len(tensors))]

    def run(self, tensors: Sequence[Tensor], first: Stage = Stage.WEIGHTS) -> list[Tensor]:
        values = self.with_room(tensors)
        return [segment(values) for segment in self.segments if segment.label.stage >= first][-1]


def split(graph: Graph, weights: int, kept: Collection[Stage], late: Collection[Node] = ()) -> Stages:
    """The first placeholders are the `weights`. Stages that are not `kept` run as part of the step."""
    *nodes, output = in_running_order(graph)
    for node in nodes:
        found = latest_input_stage(node)
        node.meta["stage"] = found if found is Stage.CONSTANT or found in kept else Stage.STEP
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    labels = _labels(nodes, output, placeholders[weights:], late)
    work = [node for node in nodes if node.op == "call_function" and not _is_view(node)]
    members: dict[Label, list[Node]] = defaultdict(list)
    for node in work:
        members[labels[node]].append(node)
    members.pop(Label(Stage.CONSTANT), None)
    order = sorted({*members} if Stage.STEP in map(stage, work) else {*members, Label(Stage.STEP)})
    labels[output] = order[-1]

    passed = [node for node in work if spec(node) and any(labels[r] != labels[node] for r in _readers(node))]
    constants = [node for node in passed if stage(node) is Stage.CONSTANT]
    slots = [node for node in passed if _outlives_call(node, labels[node])]
    positions = {node: index for index, node in enumerate([*placeholders, *constants, *slots])}
    segments = []
    for label in order:
        filled = [number for number, node in enumerate(slots) if labels[node] == label]
        handed_on = [node for node in passed if labels[node] == label and node not in positions]
        returned: Any = output.args[0] if label == order[-1] else handed_on
        results = slice(len(positions), len(positions) + len(returned))
        routine = Routine(members[label], positions, set(slots), returned)
        segments.append(Segment(label, routine, filled, results, list(map(spec, returned))))
        positions |= {node: results.start + index for index, node in enumerate(handed_on)}
    looked_up = [node for node in slots if labels[node].depth is Depth.TABLED]
    step = [node for node in work if stage(node) is Stage.STEP and node.target is not operator.getitem]
    return Stages(
        constants=Routine([node for node in work if stage(node) is Stage.CONSTANT], positions, (), constants),
        segments=segments,
        table_row=Routine(members[labels[looked_up[0]]], positions, (), looked_up) if looked_up else None,
        slots=[spec(node) for node in slots],
        recipes=recipes_of(slots, placeholders[:weights]),
        step_ops=dict(Counter(map(op_name, step))),
        on_one_gpu=_on_one_gpu([node for node in work if stage(node) is not Stage.CONSTANT])
        and not any(map(_prevents_capture, work)),
        read_directly=frozenset(
            place
            for each in segments
            if each.label != DERIVED
            for place in each.routine.reads
            if place < weights
        ),
    )


def _prevents_capture(node: Node) -> bool:
    return has_effects(node) and not is_pause(node) and not getattr(node.target, "is_capturable", False)


def _outlives_call(node: Node, label: Label) -> bool:
    return Stage.CONSTANT < label.stage < Stage.STEP or node.target is cached or label.depth is Depth.TABLED


def _leading_to(ends: Collection[Node], nodes: list[Node]) -> set[Node]:
    """`ends`, and all that feeds them without being cached."""
    found = set(ends)
    for node in reversed(nodes):
        if node in found and node.target is not cached:
            found.update(node.all_input_nodes)
    return found


def _labels(nodes: list[Node], output: Node, inputs: list[Node], late: Collection[Node]) -> dict[Node, Label]:
    features = [node for node in nodes if node.target is cached]
    after = depending_on(features, nodes) if features else set()
    # The cached features arrive on the caller's stream, as the late inputs do.
    waiting = depending_on([*late, *features], nodes) if late else set()
    beyond_weights = depending_on(inputs, nodes)  # such as a library's cached table for this size
    shallow = _leading_to(output.all_input_nodes, nodes) if features else set()
    timely = _leading_to([node for node in nodes if node.target is tabled], nodes)
    labels = {node: Label(Stage.CONDITIONING, 1, (index,)) for index, node in enumerate(inputs)}
    read = [
        index for index, node in enumerate(inputs) if node in timely and stage(node) is Stage.CONDITIONING
    ]
    table = Label(Stage.STEP, -1, tuple(read), depth=Depth.TABLED)
    pauses = 0
    for node in nodes:
        if is_pause(node):
            pauses += 1
            labels[node] = Label(Stage.STEP, piece=2 * pauses - 1)
        elif node.target is operator.getitem:
            labels[node] = labels[node.all_input_nodes[0]]
        elif stage(node) is Stage.STEP and node in timely:
            labels[node] = table
        elif stage(node) is Stage.STEP:
            is_deep = features and (node not in shallow or node.target is cached)
            depth = Depth.DEEP if is_deep else Depth.AFTER if node in after else Depth.BEFORE
            labels[node] = Label(Stage.STEP, is_late=node in waiting, depth=depth, piece=2 * pauses)
        elif stage(node) is Stage.WEIGHTS and node in beyond_weights:
            labels[node] = Label(Stage.WEIGHTS, breadth=1)
        elif stage(node) is not Stage.CONDITIONING:
            labels[node] = Label(stage(node))
        elif node.op != "placeholder":
            reads = {index for source in node.all_input_nodes for index in labels[source].reads}
            labels[node] = Label(Stage.CONDITIONING, len(reads), tuple(sorted(reads)))
    return labels


def in_running_order(graph: Graph) -> Iterator[Node]:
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
