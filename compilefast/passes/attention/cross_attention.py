"""Attention over a prompt's few keys, with the split into heads and the query's projection, is one op.

Library kernels tile the keys by 128 or more, and so spend most of their time here on padding.
"""

from torch.fx import Graph

from compilefast.graph.nodes import arguments, aten, emit, is_only_use, replace, shape
from compilefast.ops.attention.cross_attention import MAX_KEYS, cross_attention, projected_cross_attention
from compilefast.passes.attention.matchers import split_like, unmasked_attentions


def fuse_cross_attention(graph: Graph) -> int:
    matches = 0
    for node, q, k, v, scale in unmasked_attentions(graph):
        query, key, value = arguments(node)[:3]
        batch, heads, tokens, size = shape(query)
        keys = shape(key)[2]
        # Self-attention is left alone on small maps too, or each new size could need a new kernel.
        if keys > MAX_KEYS or keys == tokens or not shape(key) == shape(value) == (batch, heads, keys, size):
            continue
        if is_only_use(q, aten.linear.default) and arguments(q)[2] is None:
            x, weight, _ = arguments(q)
            fused = emit(node, projected_cross_attention, x, weight, k, v, heads, scale, shape=shape(q))
        else:
            fused = emit(node, cross_attention, q, k, v, heads, scale, shape=shape(q))
        replace(node, split_like(node, fused))
        matches += 1
    return matches
