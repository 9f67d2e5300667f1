"""Rewrite the graph of each kind of block once, and then write it out in the place of each of its calls."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from compilefast.graph.blocks import Block
from compilefast.graph.budget import lent, pass_on_refusal
from compilefast.graph.nodes import Stage, arguments, aten, erase_dead_nodes, latest_input_stage, stage
from compilefast.graph.stages import in_running_order
from compilefast.torch_internals import OpOverload, QuickGraph


class Bodies:
    """Those of the `wanted` blocks that a graph calls, at the stages that their arguments have now."""

    def __init__(self, graph: Graph, wanted: Callable[[Block], bool] = lambda _: True) -> None:
        self._graph = graph
        calls = (node for node in graph.nodes if isinstance(node.target, Block) and wanted(node.target))
        kinds: dict[Node, Any] = {call: (call.target, tuple(map(stage, call.args))) for call in calls}  # type: ignore[arg-type]
        bodies = {kind: _at_stages(*kind) for kind in dict.fromkeys(kinds.values())}
        self._of_call = {call: bodies[kind] for call, kind in kinds.items()}

    def __bool__(self) -> bool:
        return bool(self._of_call)

    def rewrite(self, function: Callable[[Graph], Counter[str]]) -> Counter[str]:
        """`function` counts its matches in a body. They count, and cost, as often as that is called."""
        matches = Counter[str]()
        for body, copies in Counter(self._of_call.values()).items():
            with lent(self._graph, body, copies):
                matches.update({name: count * copies for name, count in function(body).items()})
        return matches

    def write_out(self, are_rewritten: bool = True) -> None:
        """What several calls make from the same inputs is made once."""
        if not self:
            return
        orders = {body: list(in_running_order(body)) for body in set(self._of_call.values())}
        shared: dict[tuple[Node, ...], Node] = {}
        for call, body in self._of_call.items():
            if call.users:
                _put_in_place(call, body, orders[body], shared)
        erase_dead_nodes(self._graph)
        # A pass may have counted on a value being made anew at each step, so nothing is hoisted any further.
        for node in self._graph.nodes if are_rewritten else ():
            node.meta["least_stage"] = node.meta.get("stage", Stage.CONSTANT)


def _at_stages(block: Block, stages: Sequence[Stage]) -> Graph:
    """A copy of the block's graph, for weights and inputs of these stages."""
    graph = QuickGraph()
    copies: dict[Node, Node] = {}
    given = iter(stages)
    for node in block.graph.nodes:
        copy = copies[node] = _copy(graph, node, copies)
        if node.op != "output":
            copy.meta["stage"] = next(given) if node.op == "placeholder" else latest_input_stage(copy)
        if node.op == "placeholder":
            copy.meta["is_conditioning"] = stage(copy) is Stage.CONDITIONING
    return graph


def _put_in_place(call: Node, body: Graph, order: list[Node], shared: dict[tuple[Node, ...], Node]) -> None:
    graph = call.graph
    copies: dict[Node, Any] = dict(zip(body.find_nodes(op="placeholder"), call.args, strict=True))
    for placeholder, given in copies.items():
        pass_on_refusal(placeholder, given)
    *nodes, output = (node for node in order if node.op != "placeholder")
    with graph.inserting_before(call):
        for node in nodes:
            identity = node, *map(copies.__getitem__, node.all_input_nodes)
            copy = copies[node] = shared.get(identity) or _copy(graph, node, copies)
            # What a product has made may be overwritten by the next.
            if isinstance(node.target, OpOverload) and node.target is not aten.linear.default:
                shared[identity] = copy
    for result in list(call.users):
        result.replace_all_uses_with(copies[arguments(output)[0][arguments(result)[1]]])
        graph.erase_node(result)
    graph.erase_node(call)


def _copy(graph: Graph, node: Node, copies: dict[Node, Any]) -> Node:
    args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)  # type: ignore[arg-type, misc]
    copy = graph.create_node(node.op, node.target, args, kwargs)
    copy.meta.update(node.meta)
    return copy
