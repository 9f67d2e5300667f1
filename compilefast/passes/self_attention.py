"""Attention of tokens over themselves, with the split into heads, is one op where there is a kernel."""

from torch.fx import Graph

from compilefast.graph.heads import before_split, split_like
from compilefast.graph.nodes import arguments, aten, calls_to, emit, replace, shape
from compilefast.ops.self_attention import HEAD_SIZES, self_attention
from compilefast.ops.wide_attention import MIN_WIDTH, wide_attention


def fuse_self_attention(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, aten.scaled_dot_product_attention.default):
        query, key, value, mask, _, is_causal, scale, *_ = arguments(node)
        q, k, v = before_split(query), before_split(key), before_split(value)
        if q is None or k is None or v is None or mask is not None or is_causal:
            continue
        if not shape(query) == shape(key) == shape(value):
            continue
        _, heads, _, size = shape(query)
        scale = size**-0.5 if scale is None else scale
        if size in HEAD_SIZES:
            fused = emit(node, self_attention, q, k, v, heads, scale, shape=shape(q))
        elif heads == 1 and size >= MIN_WIDTH:
            fused = emit(node, wide_attention, q, k, v, scale, shape=shape(q))
        else:
            continue
        replace(node, split_like(node, fused))
        matches += 1
    return matches
