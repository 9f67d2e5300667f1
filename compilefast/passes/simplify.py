"""x * 1, x / 1, copies, changes of layout and cat(split(x)) = x; and equal calls are one call."""

from typing import Any

from torch.fx import Graph, Node

from compilefast.graph.nodes import arguments, aten, calls_to, emit, is_call, replace, spec
from compilefast.passes.views import as_piece, cast_source

# No-ops whenever shape, dtype and device stay as they were.
_COPIES = frozenset(
    (
        aten.alias.default,
        aten.clone.default,
        aten.contiguous.default,
        aten.detach.default,
        aten.dropout.default,
        aten.expand.default,
        aten.reshape.default,
        aten.slice.Tensor,
        aten.to.device,
        aten.to.dtype,
        aten.to.dtype_layout,
    )
)


def simplify(graph: Graph) -> int:
    matches = 0
    # `type_as` would count as a reader of a tensor that only lends its dtype.
    for node in calls_to(graph, aten.type_as.default):
        if source := cast_source(node):
            replace(node, emit(node, aten.to.dtype, source, spec(node).dtype))
    seen: dict[Any, Node] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        equal: Any = node.args[0] if _is_no_op(node) else rejoined(node) or _first_alike(node, seen)
        if equal is not node:
            replace(node, equal)
            matches += 1
    return matches


def _is_no_op(node: Node) -> bool:
    source: Any = node.args[0] if node.args else None
    by_one = is_call(node, aten.mul.Tensor, aten.div.Tensor) and node.args[1] == 1
    return (by_one or node.target in _COPIES) and isinstance(source, Node) and spec(source) == spec(node)


def rejoined(node: Node) -> Node | None:
    """The tensor whose pieces `node` joins, if it has them all and in order."""
    if not is_call(node, aten.cat.default):
        return None
    parts, dim = arguments(node)
    whole, position = None, 0
    for part in parts:
        if not (piece := as_piece(part)):
            return None
        whole = whole or piece.whole
        if piece[:3] != (whole, dim % len(spec(node).shape), position):
            return None
        position = piece.stop
    return whole if whole and spec(whole) == spec(node) else None


def _first_alike(node: Node, seen: dict[Any, Node]) -> Node:
    # A node prints as its unique name, and printing tells 1 from 1.0 and True.
    identity = node.target, repr(node.args), repr(node.kwargs)
    if not seen.setdefault(identity, node).users:  # It went with the cat that read it.
        seen[identity] = node
    return seen[identity]
