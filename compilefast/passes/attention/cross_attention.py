"""Attention over a prompt's few keys, with the split into heads and the query's projection, is one op.

Library kernels tile the keys by 128 or more, and so spend most of their time here on padding. A longer
prompt with a mask on its keys is mostly padding of its own, which `padded_attention` skips.
"""

import torch
from torch.fx import Graph, Node

from compilefast.graph.nodes import arguments, aten, emit, is_only_use, replace, reshaped, shape, spec
from compilefast.ops.attention import padded_attention as padded
from compilefast.ops.attention.cross_attention import MAX_KEYS, cross_attention, projected_cross_attention
from compilefast.passes.attention.library_attention import Mask, as_additive, without_repeats
from compilefast.passes.attention.matchers import split_attentions, split_like, unmasked_attentions


def fuse_cross_attention(graph: Graph) -> int:
    return _fuse_short(graph) + _fuse_padded(graph)


def _fuse_short(graph: Graph) -> int:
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


def _fuse_padded(graph: Graph) -> int:
    matches = 0
    additive: dict[tuple[Mask, torch.dtype], Node] = {}
    for node, q, k, v, scale in split_attentions(graph):
        query, key, value, given = arguments(node)[:4]
        batch, heads, tokens, size = shape(query)
        keys, dtype = shape(key)[2], spec(query).dtype
        if not given or not shape(key) == shape(value) == (batch, heads, keys, size):
            continue
        mask = without_repeats(given)
        is_prompt = MAX_KEYS < keys <= padded.MAX_KEYS and keys != tokens
        is_on_keys = mask.sizes in ((batch, 1, 1, keys), (1, 1, 1, keys))
        if not (is_prompt and is_on_keys and size <= padded.MAX_HEAD_SIZE and size % 8 == 0):
            continue
        if (mask, dtype) not in additive:
            additive[mask, dtype] = as_additive(node, reshaped(node, mask.source, mask.sizes), dtype)
        lengths = emit(node, padded.key_lengths, k, heads, shape=(batch, heads, keys))
        operands = q, k, v, additive[mask, dtype], lengths, heads, scale
        replace(node, split_like(node, emit(node, padded.padded_attention, *operands, shape=shape(q))))
        matches += 1
    return matches
