"""GroupNorm takes its input's moments from the convolution or the add that wrote it, and reads it only once.

A skip connection's moments serve both the norm after it and the one at its far end. That one reads the two
halves where they lie, and so does the 1x1 shortcut beside it, so no concatenation is written.
"""

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    emit_view,
    is_call,
    is_only_use,
    is_plain_linear,
    replace,
    reshaped,
    shape,
    stage,
)
from compilefast.ops.conv.winograd_output import measured_winograd_output, winograd_output
from compilefast.ops.library import linear_into
from compilefast.ops.linear.bias_residual import bias_residual
from compilefast.ops.norm.group_norm import group_norm, skip_group_norm
from compilefast.ops.norm.moments import measure
from compilefast.ops.norm.normalize import normalize
from compilefast.passes.linear.matchers import as_residual_terms
from compilefast.passes.norm.matchers import emit_measured, is_worth_measuring, moments_beside


def emit_moments(graph: Graph) -> int:
    looked_at: dict[Node, Node] = {}
    return sum(_rewrite(node, looked_at) for node in calls_to(graph, group_norm, skip_group_norm))


def _rewrite(node: Node, looked_at: dict[Node, Node]) -> bool:
    x, weight, bias, groups, eps, silu, *terms = arguments(node)
    if node.target is group_norm:
        pre_bias, shift = terms or (None, None)
        residual, tail, outputs = None, None, {0: node}
    else:
        pre_bias, residual, tail = terms
        shift, outputs = None, {arguments(user)[1]: user for user in node.users}
    normed, total = outputs.get(0), outputs.get(1)
    shortcut = _shortcut_of(total) if tail and total else None
    if not (normed and weight and bias) or (tail and total and not shortcut):
        return False
    # Moments are never handed from one stage to another, since their size is not known here.
    if not all(is_worth_measuring(part) and stage(part) is stage(node) for part in (x, tail) if part):
        return False

    first = min(outputs.values())
    head = _measured_sum(first, x, pre_bias, shift, residual) if pre_bias or shift or residual else x
    is_doubled = tail is head
    head, head_moments = _with_moments(first, head, looked_at)
    tail_moments = None
    if tail:
        tail, tail_moments = _with_moments(first, head if is_doubled else tail, looked_at)
    norm = (weight, bias, groups, eps, silu)
    replace(normed, emit(normed, normalize, head, head_moments, tail, tail_moments, *norm))
    if shortcut and tail:
        _read_in_halves(shortcut, head, tail)
    elif total:
        replace(total, head)
    return True


def _measured_sum(before: Node, x: Node, *terms: Node | None) -> Node:
    if is_only_use(x, winograd_output):
        return emit_measured(before, measured_winograd_output, *arguments(x), *terms, shape=shape(x))
    return emit_measured(before, measure, x, *terms, shape=shape(x))


def _with_moments(reader: Node, x: Node, looked_at: dict[Node, Node]) -> tuple[Node, Node | None]:
    """`x`, or what has replaced it, and its moments."""
    if is_call(x, bias_residual, aten.add.Tensor):
        addend, bias, residual = arguments(x) if x.target is bias_residual else as_residual_terms(x)
        if addend is not x:
            replace(x, total := _measured_sum(x, addend, bias, None, residual))
            x = total
    if moments := moments_beside(x):
        return x, moments
    if x not in looked_at:
        looked_at[x] = emit_measured(reader, measure, x, shape=shape(x))
    return x, moments_beside(looked_at[x])


def _shortcut_of(total: Node) -> Node | None:
    """The linear layer over its channels, if that is all that reads `total`."""
    rows, *others = total.users
    if others or not is_only_use(rows, aten.reshape.default) or shape(rows)[-1] != shape(total)[-1]:
        return None
    (product,) = rows.users
    if not is_plain_linear(product) or rows in arguments(product)[1:] or stage(product) is not stage(total):
        return None
    return product


def _read_in_halves(product: Node, head: Node, tail: Node) -> None:
    _, weight, bias = arguments(product)

    def operands(part: Node, start: int) -> tuple[Node, Node]:
        width = shape(part)[-1]
        columns = emit_view(
            product, aten.slice.Tensor, weight, 1, start, start + width, shape=(shape(weight)[0], width)
        )
        return reshaped(product, part, (*shape(product)[:-1], width)), columns

    first = emit(product, aten.linear.default, *operands(head, 0), bias)
    replace(product, emit(product, linear_into, *operands(tail, shape(head)[-1]), first))
