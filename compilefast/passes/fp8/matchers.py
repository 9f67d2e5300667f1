"""Finding the linear layers of a transformer block, from the ops that feed them."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from compilefast.graph.nodes import (
    Stage,
    arguments,
    aten,
    is_call,
    is_plain_linear,
    is_static,
    permutation,
    same_dtype,
    shape,
    spec,
    stage,
)
from compilefast.ops import dispatch
from compilefast.ops.attention.cross_attention import projected_cross_attention
from compilefast.ops.library import linear_into
from compilefast.ops.linear.linear_geglu import linear_geglu


def suits_hopper(x: Node) -> bool:
    """Whether a rewrite that only Hopper's kernels repay may take `x`. Off a GPU, the references run."""
    card = dispatch.card(spec(x).device)
    return card.has_warpgroup_mma or not card.is_nvidia


def weight_and_bias(layer: Node) -> tuple[Node, Node | None]:
    _, weight, bias, *_ = arguments(layer)
    return weight, bias if is_call(layer, aten.linear.default, linear_geglu) else None


def projection_of(norm: Node) -> Node | None:
    """The op that multiplies a `layer_norm`'s result by a weight, if nothing else reads that result."""
    return _only_layer(norm, linear_geglu, projected_cross_attention)


def next_layer(node: Node) -> Node | None:
    """The `linear` or `linear_into` that takes `node`'s rows, in any shape, if nothing else reads them."""
    view = _last_view(node)
    return _only_layer(view, linear_into) if shape(view)[-1:] == shape(node)[-1:] else None


def _only_layer(x: Node, *fused: Callable[..., Any]) -> Node | None:
    """The one reader of `x` in the step, if it is `linear` or one of `fused`, and its weights hold still."""
    if len(x.users) != 1 or stage(x) is not Stage.STEP:
        return None
    (layer,) = x.users
    if not (is_plain_linear(layer) or is_call(layer, *fused)) or x in layer.args[1:]:
        return None
    parameters = weight_and_bias(layer)
    return layer if is_static(*parameters) and same_dtype(x, layer, *parameters) else None


def _last_view(node: Node) -> Node:
    """Follow `node` through views that keep its elements' order, for as long as it has one reader."""
    while len(node.users) == 1:
        (reader,) = node.users
        if (order := permutation(reader)) and len(reader.users) == 1:
            (reader,) = reader.users
            if [order[dim] for dim in permutation(reader) or ()] != sorted(order):
                break
        elif not is_call(reader, aten.reshape.default):
            break
        node = reader
    return node
