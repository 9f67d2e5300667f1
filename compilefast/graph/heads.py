"""Attention's split of channels into heads, and the way back."""

from torch.fx import Node

from compilefast.graph.nodes import arguments, aten, is_call, permutation, permuted, reshaped, shape

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def before_split(node: Node) -> Node | None:
    """The tensor [batch, tokens, heads * size] that `node` is, split into heads."""
    if permutation(node) != _SWAP_HEADS_AND_TOKENS or not is_call(node.args[0], aten.reshape.default):
        return None
    batch, heads, tokens, size = shape(node)
    source = arguments(arguments(node)[0])[0]
    return source if shape(source) == (batch, tokens, heads * size) else None


def split_like(node: Node, joined: Node) -> Node:
    """`joined`, which is [batch, tokens, heads * size], split into heads as `node` is."""
    batch, heads, tokens, size = shape(node)
    return permuted(node, reshaped(node, joined, (batch, tokens, heads, size)), _SWAP_HEADS_AND_TOKENS)
