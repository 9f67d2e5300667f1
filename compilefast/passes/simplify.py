"""x * 1, x / 1, copies, changes of layout and cat(split(x)) = x; and equal calls are one call.

Nearest upsampling needs no cast to a wider dtype and back, and a lone head is spelled as a split into heads.
"""

from typing import Any

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    emit_view,
    is_call,
    permuted,
    replace,
    reshaped,
    shape,
    spec,
)
from compilefast.passes.views import NEAREST, as_piece, cast_source, only_reader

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
    matches += sum(map(_upsample_without_casts, calls_to(graph, *NEAREST)))
    matches += sum(map(_split_into_one_head, calls_to(graph, aten.scaled_dot_product_attention.default)))
    seen: dict[Any, Node] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        equal: Any = node.args[0] if _is_no_op(node) else rejoined(node) or _first_alike(node, seen)
        if equal is not node:
            replace(node, equal)
            matches += 1
    return matches


def _upsample_without_casts(node: Node) -> bool:
    wide, *sizes = arguments(node)
    x, result = cast_source(wide), only_reader(node)
    if not x or not result or cast_source(result) is not node or spec(x).dtype != spec(result).dtype:
        return False
    if spec(x).dtype.itemsize >= spec(wide).dtype.itemsize:
        return False
    replace(result, emit(result, node.target, x, *sizes))  # type: ignore[arg-type]
    return True


def _split_into_one_head(attention: Node) -> bool:
    """For the pieces of one projection, as a video VAE's attention takes them."""
    operands = arguments(attention)[:3]
    if not all(len(shape(x)) == 4 and shape(x)[1] == 1 for x in operands):
        return False
    if not all((piece := as_piece(x)) and piece.dim == 3 for x in operands):
        return False
    for x in dict.fromkeys(operands):
        batch, _, tokens, size = shape(x)
        rows, sizes = reshaped(attention, x, (batch, tokens, size)), [batch, tokens, 1, size]
        heads = emit_view(attention, aten.reshape.default, rows, sizes, shape=sizes)
        attention.replace_input_with(x, permuted(attention, heads, [0, 2, 1, 3]))
    return True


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
