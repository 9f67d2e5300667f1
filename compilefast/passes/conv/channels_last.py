"""op(x) = to_first(op'(to_last(x))), and to_last(to_first(x)) = x.

Convolutions and GroupNorm move to channels-last tensors, and pull the ops between them along, until
permutes are left only at the graph's edges.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from compilefast.graph.budget import can_afford, keeps_weights
from compilefast.graph.nodes import (
    Stage,
    arguments,
    aten,
    emit,
    is_call,
    permutation,
    permuted,
    replace,
    reshaped,
    shape,
    spec,
    stage,
)
from compilefast.ops.conv.taps import dense_taps
from compilefast.ops.library import conv, torch_group_norm
from compilefast.passes.conv.matchers import lies_channels_last


def move_channels_last(graph: Graph) -> int:
    """Returns the number of convolutions and norms moved."""
    matches = 0
    for node in [node for node in graph.nodes if node.op == "call_function" and node.meta["spec"]]:
        if (order := permutation(node)) and permutation(node.args[0]):
            replace(node, permuted(node, arguments(node)[0], order))
        elif len(shape(node)) >= 3 and (moved := _moved(node)):
            matches += is_call(node, aten.conv2d.default, aten.group_norm.default)
            replace(node, to_first(node, moved))
    return matches


def _moved(node: Node) -> Node | None:
    """`node` with its channels last, where that is worth having."""
    batch, channels, *space = shape(node)
    last_shape = (batch, *space, channels)
    if is_call(node, aten.conv2d.default) and len(space) == 2:
        x, weight, bias, *geometry = arguments(node)
        result = emit(node, conv, to_last(node, x), _kept_last(node, weight), *geometry, shape=last_shape)
        # PyTorch adds the bias in a second kernel anyway; as a node, a neighbour can take it over.
        return result if bias is None else emit(node, aten.add.Tensor, result, bias, shape=last_shape)
    if is_call(node, aten.group_norm.default):
        x, groups, weight, bias, eps, *_ = arguments(node)
        return emit(node, torch_group_norm, to_last(node, x), weight, bias, groups, eps, shape=last_shape)

    sources = node.all_input_nodes
    if is_call(node, aten.stack.default) and len(space) > 3 and all(map(lies_channels_last, sources)):
        parts, dim = arguments(node)  # as when a video's frames are doubled
        if (dim := dim % len(last_shape)) > 1:
            return emit(
                node, aten.stack.default, [to_last(node, x) for x in parts], dim - 1, shape=last_shape
            )
    if not any(map(_is_to_first, sources)):
        return None
    if is_call(node, aten.reshape.default):
        same_channels = shape(sources[0])[:2] == (batch, channels)
        return reshaped(node, to_last(node, sources[0]), last_shape) if same_channels else None
    if any(len(shape(source)) not in (0, len(last_shape)) for source in sources):
        return None
    if is_call(node, aten.cat.default) and arguments(node)[1] == 1:
        parts = [to_last(node, part) for part in arguments(node)[0]]
        return emit(node, aten.cat.default, parts, -1, shape=last_shape)
    if (
        len(space) > 1
        and torch.Tag.pointwise in getattr(node.target, "tags", ())
        and "memory_format" not in node.kwargs
    ):
        moved: Any = map_arg((node.args, node.kwargs), lambda x: to_last(node, x) if shape(x) else x)
        return emit(node, node.target, *moved[0], shape=last_shape, **moved[1])  # type: ignore[arg-type]
    return None


def _kept_last(before: Node, weight: Node) -> Node:
    """A copy with its channels last, if one can be kept. Otherwise each step's convolution makes its own."""
    outputs, inputs, height, width = shape(weight)
    if weight.op != "placeholder" or stage(weight) is not Stage.WEIGHTS or not keeps_weights(weight.graph):
        return weight
    if height * width == 1 or weight.meta["strides"][1] == 1 or not can_afford(weight):
        return weight
    copy = emit(before, dense_taps, permuted(before, weight, [0, 2, 3, 1]))
    copy.meta["spec"] = spec(weight)._replace(shape=(outputs, height, width, inputs))
    return permuted(before, copy, [0, 3, 1, 2])


def _first_order(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _is_to_first(node: Node) -> bool:
    order = permutation(node)
    return order is not None and len(order) >= 3 and order == _first_order(len(order))


def to_first(before: Node, x: Node) -> Node:
    return permuted(before, x, _first_order(len(shape(x))))


def to_last(before: Node, x: Node) -> Node:
    batch, channels, *space = shape(x)
    if set(space) == {1} and not _is_to_first(x):  # one value a channel, as the time embedding has
        while is_call(x, aten.reshape.default):
            x = arguments(x)[0]
        return reshaped(before, x, (batch, *space, channels))
    return permuted(before, x, [0, *range(2, len(space) + 2), 1])
