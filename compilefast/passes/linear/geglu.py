"""value, gate = h.chunk(2, -1); value * gelu(gate) = geglu(h)."""

import operator

from torch.fx import Graph, Node

from compilefast.graph.nodes import arguments, aten, calls_to, emit, is_only_use, replace, shape
from compilefast.ops.linear.geglu import geglu


def fuse_geglu(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, aten.mul.Tensor):
        left, right = arguments(node)
        if hidden := _gated_input(left, right) or _gated_input(right, left):
            replace(node, emit(node, geglu, hidden))
            matches += 1
    return matches


def _gated_input(value: Node, activated: Node) -> Node | None:
    if not is_only_use(value, operator.getitem) or not is_only_use(activated, aten.gelu.default):
        return None
    gate, approximate = arguments(activated)
    halves, index = arguments(value)
    if approximate != "none" or index != 0 or halves.target is not aten.chunk.default:
        return None
    hidden = arguments(halves)[0]
    *rows, width = shape(value)
    is_second_half = is_only_use(gate, operator.getitem) and gate.args == (halves, 1)
    return hidden if is_second_half and shape(hidden) == (*rows, 2 * width) else None
