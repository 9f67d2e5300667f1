"""Attention's split of channels into heads, and the way back."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit_view,
    is_call,
    permutation,
    permuted,
    reshaped,
    shape,
)
from compilefast.passes.views import Piece, as_piece

SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
RESHAPES = (aten.reshape.default, aten.unflatten.int)


def split_attentions(graph: Graph) -> Iterator[tuple[Node, Node, Node, Node, float]]:
    """Those that are not causal: each with its q, k and v before their split into heads, and its scale."""
    for node in calls_to(graph, aten.scaled_dot_product_attention.default):
        query, key, value, _, _, is_causal, scale, *_ = arguments(node)
        q, k, v = _before_split(query), _before_split(key), _before_split(value)
        if q and k and v and not is_causal:
            yield node, q, k, v, shape(query)[-1] ** -0.5 if scale is None else scale


def unmasked_attentions(graph: Graph) -> Iterator[tuple[Node, Node, Node, Node, float]]:
    return (found for found in split_attentions(graph) if arguments(found[0])[3] is None)


def _before_split(node: Node) -> Node | None:
    """The tensor [batch, tokens, heads * size] that `node` is, split into heads."""
    if permutation(node) != SWAP_HEADS_AND_TOKENS or not is_call(node.args[0], *RESHAPES):
        return None
    batch, heads, tokens, size = shape(node)
    source = arguments(arguments(node)[0])[0]
    return source if shape(source) == (batch, tokens, heads * size) else None


def split_like(node: Node, joined: Node) -> Node:
    """`joined`, which is [batch, tokens, heads * size], split into heads as `node` is."""
    batch, heads, tokens, size = shape(node)
    return permuted(node, reshaped(node, joined, (batch, tokens, heads, size)), SWAP_HEADS_AND_TOKENS)


def as_slice(node: Node) -> Piece | None:
    """`as_piece`, where the dimension stays."""
    piece = as_piece(node)
    return piece if piece and len(shape(piece.whole)) == len(shape(node)) else None


def token_slice(before: Node, x: Node, tokens: range) -> Node:
    """x[:, tokens]."""
    batch, count, *rest = shape(x)
    if len(tokens) == count:
        return x
    return emit_view(
        before, aten.slice.Tensor, x, 1, tokens.start, tokens.stop, shape=(batch, len(tokens), *rest)
    )
