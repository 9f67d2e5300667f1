"""The projections on either side of a joint attention use their stream's tokens where they lie.

Before it, cat(linear(text), linear(image)) = two products into one tensor, so V is never copied. That is
for a batch of one, where a stream's tokens are one matrix. After it, in a larger batch, linear(joint[:, a:b])
is a product for each image. This hides the products from other passes, so it has to run after them.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    emit_view,
    is_plain_linear,
    replace,
    shape,
    spec,
    stage,
)
from compilefast.ops.attention.joint_projections import linear_of_tokens, linear_to_tokens
from compilefast.ops.attention.norm_rope import Stream, norm_rope
from compilefast.passes.attention.matchers import as_slice, token_slice
from compilefast.passes.views import Piece

_SECOND_STREAM = len(Stream._fields)
_V = Stream._fields.index("v")


def project_in_place(graph: Graph) -> int:
    matches = sum(map(_write_values_in_place, calls_to(graph, norm_rope)))
    for node in calls_to(graph, aten.linear.default):
        x, weight, bias = arguments(node)
        piece = as_slice(x) if len(shape(x)) == 3 and shape(x)[0] > 1 else None
        if piece and piece.dim == 1 and is_plain_linear(node):
            replace(node, emit(node, linear_of_tokens, x, weight, bias))
            matches += 1
    return matches


def _write_values_in_place(call: Node) -> bool:
    args: list[Any] = list(call.args)
    if len(args) <= 2 * _SECOND_STREAM or not args[_V] or shape(args[_V])[0] != 1:
        return False
    first, second = _as_columns(args[_V]), _as_columns(args[_SECOND_STREAM + _V])
    products = first.whole, second.whole
    if (
        first[1:] != second[1:]
        or first.whole is second.whole
        or shape(first.whole)[2] != shape(second.whole)[2]
    ):
        return False
    if not all(
        is_plain_linear(p) and stage(p) is stage(call) and set(_readers(p)) == {call} for p in products
    ):
        return False
    counts = shape(first.whole)[1], shape(second.whole)[1]
    tokens = {first.whole: range(counts[0]), second.whole: range(counts[0], sum(counts))}
    early, last = sorted(products)  # Each stays in its place, since its input may be overwritten later.
    joint = _write(last, _write(early, None, tokens[early], sum(counts)), tokens[last], sum(counts))
    args[_V] = args[_SECOND_STREAM + _V] = None
    for index, arg in enumerate(args):  # Q and K, where they are packed with V
        if isinstance(arg, Node) and (columns := _as_columns(arg)).whole in tokens:
            args[index] = token_slice(last, _columns_of(last, joint, columns), tokens[columns.whole])
    call.args = tuple(args)
    for output in [output for output in call.users if output.args[1] == (2 if args[1] else 1)]:
        replace(output, _columns_of(last, joint, first))
    return True


def _write(product: Node, joint: Node | None, tokens: range, count: int) -> Node:
    sizes = (1, count, shape(product)[2])
    return emit(product, linear_to_tokens, *arguments(product), joint, tokens.start, count, shape=sizes)


def _as_columns(node: Node) -> Piece:
    piece = as_slice(node)
    return piece if piece and piece.dim == 2 else Piece(node, 2, 0, shape(node)[-1])


def _columns_of(before: Node, joint: Node, columns: Piece) -> Node:
    sizes = (*shape(joint)[:2], columns.stop - columns.start)
    return emit_view(before, aten.slice.Tensor, joint, 2, columns.start, columns.stop, shape=sizes)


def _readers(product: Node) -> Iterator[Node]:
    """Those of it, and of its slices of columns."""
    for user in product.users:
        parts = [user] if spec(user) else list(user.users)
        if parts and all((piece := as_slice(part)) and piece[:2] == (product, 2) for part in parts):
            yield from (reader for part in parts for reader in part.users)
        else:
            yield user
