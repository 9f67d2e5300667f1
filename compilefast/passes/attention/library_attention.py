"""An attention that stays with PyTorch gets its mask in the form that PyTorch's kernels read.

That is additive, in rows that start on 16 bytes, and not repeated over heads or queries. PyTorch would
convert and pad it in every layer. As nodes of the graph, that is done once, and outside the step.

The choice of kernel is left to PyTorch, so it follows the caller's switches. By default that is cuDNN's on
Hopper, and on earlier cards flash attention or, with a mask, the memory-efficient kernel.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from compilefast.graph.budget import keeps_weights
from compilefast.graph.nodes import (
    Stage,
    arguments,
    aten,
    calls_to,
    emit,
    emit_view,
    is_call,
    reshaped,
    shape,
    spec,
    stage,
)

_ALIGNMENT = 8  # elements


class Mask(NamedTuple):
    source: Node
    sizes: tuple[int, ...]  # Reshaped to these, it broadcasts to the scores.


def choose_attention(graph: Graph) -> int:
    readers: dict[tuple[Mask, torch.dtype], list[Node]] = defaultdict(list)
    for node in calls_to(graph, aten.scaled_dot_product_attention.default):
        query, key, _, mask, *_ = arguments(node)
        if mask and len(shape(query)) == 4 and shape(mask)[-1:] == shape(key)[-2:-1]:
            readers[without_repeats(mask), spec(query).dtype].append(node)
    matches = 0
    for (mask, dtype), attentions in readers.items():
        first, is_boolean = attentions[0], spec(mask.source).dtype is torch.bool
        is_ready = not is_boolean and mask.sizes[-1] % _ALIGNMENT == 0
        prepares = not is_ready and (len(attentions) > 1 or _is_hoisted(mask.source, first))
        if prepares or any(shape(arguments(node)[3]) != mask.sizes for node in attentions):
            smallest = reshaped(first, mask.source, mask.sizes)
            prepared = as_additive(first, smallest, dtype) if prepares else smallest
            for node in attentions:
                node.update_arg(3, prepared)
            matches += len(attentions)
    return matches


def _is_hoisted(source: Node, reader: Node) -> bool:
    is_kept = keeps_weights(source.graph) or stage(source) is Stage.CONSTANT
    return is_kept and stage(source) < stage(reader)


def without_repeats(mask: Node) -> Mask:
    if is_call(mask, aten.expand.default, aten.repeat.default):
        source = arguments(mask)[0]
        sizes = (1,) * (len(shape(mask)) - len(shape(source))) + shape(source)
        is_broadcast = all(size in (1, full) for size, full in zip(sizes, shape(mask), strict=True))
        if is_broadcast and sizes[-1] == shape(mask)[-1]:
            return Mask(source, sizes)
    if is_call(mask, aten.reshape.default) and is_call(mask.args[0], aten.repeat_interleave.self_int):
        source, repeats, dim, _ = arguments(arguments(mask)[0])
        if (
            dim == 0
            and len(shape(source)) == 3
            and shape(mask) == (shape(source)[0], repeats, *shape(source)[1:])
        ):
            return Mask(source, (shape(mask)[0], 1, *shape(mask)[2:]))
    return Mask(mask, shape(mask))


def as_additive(before: Node, mask: Node, dtype: torch.dtype) -> Node:
    *rows, keys = sizes = shape(mask)
    if spec(mask).dtype is torch.bool:  # log(1) = 0, and log(0) = -inf
        mask = emit(
            before, aten.log.default, emit(before, aten.to.dtype, mask, dtype, shape=sizes), shape=sizes
        )
    if not (padding := -keys % _ALIGNMENT):
        return mask
    padded = emit_view(
        before, aten.constant_pad_nd.default, mask, [0, padding], shape=(*rows, keys + padding)
    )
    return emit_view(before, aten.slice.Tensor, padded, -1, 0, keys, shape=sizes)
