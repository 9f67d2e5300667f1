"""linear(x, A), linear(x, B), ... = slices of linear(x, cat(A, B, ...)).

That is Q, K and V of self-attention, the time projections of all the resnets, and K and V of
cross-attention where they stay in the step. Packing copies the weights, so it takes only products that
are too small to fill a GPU by themselves.
"""

from collections import defaultdict

from torch.fx import Graph, Node

from compilefast.graph.budget import can_afford
from compilefast.graph.nodes import (
    Stage,
    arguments,
    aten,
    calls_to,
    emit,
    is_plain_linear,
    is_static,
    replace,
    shape,
    stage,
)
from compilefast.passes.linear.matchers import has_gelu_epilogue

_ALIGNMENT = 8  # elements: the slices' readers want rows that start on 16 bytes
# A layer is packed up to the first of these widths, and up to the second if an image has few tokens.
NARROW, WIDEST = 1280, 1536
MANY_TOKENS = 4096


def pack_projections(graph: Graph) -> int:
    groups: dict[tuple[Node, bool], list[Node]] = defaultdict(list)
    for node in calls_to(graph, aten.linear.default):
        x, weight, bias = arguments(node)
        if (
            stage(x) is Stage.STEP
            and is_static(weight, bias)
            and is_plain_linear(node)
            and is_worth_packing(shape(node))
            and not has_gelu_epilogue(node)
        ):
            groups[x, bias is None].append(node)
    # Each saves launches, which weigh most beside the narrowest weights.
    wanted = sorted((group for group in groups.values() if len(group) > 1), key=lambda g: shape(g[0])[-1])
    packs = [group for group in wanted if can_afford(*(arguments(node)[1] for node in group))]
    for group in packs:
        _pack(group)
    return len(packs)


def is_worth_packing(product: tuple[int, ...]) -> bool:
    *_, tokens, width = 1, *product
    return width % _ALIGNMENT == 0 and width <= (WIDEST if tokens < MANY_TOKENS else NARROW)


def _pack(group: list[Node]) -> None:
    first = group[0]
    sources, weights, biases = zip(*map(arguments, group), strict=True)
    *rows, inputs = shape(sources[0])
    width = sum(shape(node)[-1] for node in group)
    weight = emit(first, aten.cat.default, list(weights), shape=(width, inputs))
    bias = None if biases[0] is None else emit(first, aten.cat.default, list(biases), shape=(width,))
    packed = emit(first, aten.linear.default, sources[0], weight, bias, shape=(*rows, width))
    start = 0
    for node in group:
        end = start + shape(node)[-1]
        replace(node, emit(node, aten.slice.Tensor, packed, -1, start, end))
        start = end
