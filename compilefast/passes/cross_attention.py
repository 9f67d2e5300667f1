"""Attention over a prompt's few keys, with the split into heads and the query's projection, is one op.

Library kernels tile the keys by 128 or more, and so spend most of their time here on padding.
"""

from torch.fx import Graph

from compilefast.graph.heads import before_split, split_like
from compilefast.graph.nodes import arguments, aten, calls_to, emit, is_only_use, replace, shape
from compilefast.ops.cross_attention import MAX_KEYS, cross_attention, projected_cross_attention


def fuse_cross_attention(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, aten.scaled_dot_product_attention.default):
        query, key, value, mask, _, is_causal, scale, *_ = arguments(node)
        q, k, v = before_split(query), before_split(key), before_split(value)
        if q is None or k is None or v is None or mask is not None or is_causal:
            continue
        batch, heads, tokens, size = shape(query)
        keys = shape(key)[2]
        # Self-attention is left alone on small maps too, or each new size could need a new kernel.
        if keys > MAX_KEYS or keys == tokens or not shape(key) == shape(value) == (batch, heads, keys, size):
            continue
        scale = size**-0.5 if scale is None else scale
        if is_only_use(q, aten.linear.default) and arguments(q)[2] is None:
            x, weight, _ = arguments(q)
            fused = emit(node, projected_cross_attention, x, weight, k, v, heads, scale, shape=shape(q))
        else:
            fused = emit(node, cross_attention, q, k, v, heads, scale, shape=shape(q))
        replace(node, split_like(node, fused))
        matches += 1
    return matches
