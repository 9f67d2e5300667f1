"""x * 1, x / 1, copies and changes of layout = x; and equal calls are one call."""

from typing import Any

from torch.fx import Graph, Node

from compilefast.graph.nodes import aten, is_call, replace, spec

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
    seen: dict[Any, Node] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        equal: Any = node.args[0] if _is_no_op(node) else seen.setdefault(_identity(node), node)
        if equal is not node:
            replace(node, equal)
            matches += 1
    return matches


def _is_no_op(node: Node) -> bool:
    source: Any = node.args[0] if node.args else None
    by_one = is_call(node, aten.mul.Tensor, aten.div.Tensor) and node.args[1] == 1
    return (by_one or node.target in _COPIES) and isinstance(source, Node) and spec(source) == spec(node)


def _identity(node: Node) -> tuple[Any, ...]:
    # A node prints as its unique name, and printing tells 1 from 1.0 and True.
    return node.target, repr(node.args), repr(node.kwargs)
