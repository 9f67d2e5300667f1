"""Attention of tokens over themselves, with the split into heads, is one op where there is a kernel."""

from torch.fx import Graph

from compilefast.graph.nodes import arguments, emit, replace, shape
from compilefast.ops.attention.self_attention import TILES, self_attention
from compilefast.ops.attention.wide_attention import MIN_WIDTH, wide_attention
from compilefast.passes.attention.matchers import split_like, unmasked_attentions


def fuse_self_attention(graph: Graph) -> int:
    matches = 0
    for node, q, k, v, scale in unmasked_attentions(graph):
        query, key, value = arguments(node)[:3]
        if not shape(query) == shape(key) == shape(value):
            continue
        _, heads, _, size = shape(query)
        if size in TILES:
            fused = emit(node, self_attention, q, k, v, heads, scale, shape=shape(q))
        elif heads == 1 and size >= MIN_WIDTH:
            fused = emit(node, wide_attention, q, k, v, scale, shape=shape(q))
        else:
            continue
        replace(node, split_like(node, fused))
        matches += 1
    return matches
