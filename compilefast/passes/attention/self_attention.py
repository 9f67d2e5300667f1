"""Attention of tokens over themselves, with the split into heads, is one op where there is a kernel.

So is that of a share of those tokens over all of them.
"""

from torch.fx import Graph, Node

from compilefast.graph.nodes import arguments, emit, has_effects, replace, shape
from compilefast.ops.attention.self_attention import TILES, self_attention
from compilefast.ops.attention.wide_attention import MIN_WIDTH, wide_attention
from compilefast.passes.attention.matchers import as_slice, split_like, unmasked_attentions


def fuse_self_attention(graph: Graph) -> int:
    matches = 0
    for node, q, k, v, scale in unmasked_attentions(graph):
        query, key, value = arguments(node)[:3]
        batch, heads, queries, size = shape(query)
        keys = shape(k)[1] if _is_fetched(k) else queries
        if not (batch, heads, keys, size) == shape(key) == shape(value):
            continue
        if size in TILES:
            fused = emit(node, self_attention, q, k, v, heads, scale, shape=shape(q))
        elif heads == 1 and size >= MIN_WIDTH and queries == keys:
            fused = emit(node, wide_attention, q, k, v, scale, shape=shape(q))
        else:
            continue
        replace(node, split_like(node, fused))
        matches += 1
    return matches


def _is_fetched(k: Node) -> bool:
    """Whether other ranks have sent most of these keys. A prompt's are too few for the kernel to pay."""
    piece = as_slice(k)
    return piece is not None and has_effects(piece.whole)
