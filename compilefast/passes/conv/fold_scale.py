"""Move one number that lasts for many steps from a result to something that lasts as long.

s * conv(x, W, b) = conv(x, s * W, s * b) is for ControlNet's scale, on each of its outputs.
s * attention(q, k, v) = attention(q, k, s * v) is for an IP-Adapter's.
"""

from typing import Any

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    Stage,
    arguments,
    aten,
    calls_to,
    emit,
    emit_view,
    is_only_use,
    is_static,
    replace,
    shape,
    spec,
    stage,
)
from compilefast.ops.library import scaled_weight

_VIEWS = aten.reshape.default, aten.permute.default


def fold_scale(graph: Graph) -> int:
    return sum(
        _into_weights(node) or _into_values(node)
        for node in calls_to(graph, aten.mul.Tensor)
        if stage(node) is Stage.STEP and _is_lasting_number(arguments(node)[1])
    )


def _into_weights(node: Node) -> bool:
    product, scale = arguments(node)
    # A scale of the weights' own stage is a LoRA's, on a product that is too thin to gain.
    if not is_only_use(product, aten.conv2d.default) or is_static(scale):
        return False
    x, weight, bias, *geometry = arguments(product)
    if not is_static(weight, bias) or spec(weight)[1:] != spec(node)[1:]:
        return False
    scaled = (w and emit(node, aten.mul.Tensor, w, scale, shape=shape(w)) for w in (weight, bias))
    replace(node, emit(node, aten.conv2d.default, x, *scaled, *geometry))
    return True


def _into_values(node: Node) -> bool:
    result, scale = arguments(node)
    attention = _below_views(result)
    if not is_only_use(attention, aten.scaled_dot_product_attention.default) or spec(result) != spec(node):
        return False
    given = arguments(attention)
    values = _below_views(given[2])
    if len(values.users) != 1 or given.count(given[2]) != 1 or stage(values) is Stage.STEP:
        return False
    if not is_static(scale):  # else it may be made after the attention
        return False
    (reader,) = values.users
    reader.replace_input_with(values, emit_view(reader, scaled_weight, values, scale, shape=shape(values)))
    replace(node, result)
    return True


def _below_views(node: Any) -> Any:
    while is_only_use(node, *_VIEWS):
        node = arguments(node)[0]
    return node


def _is_lasting_number(scale: object) -> bool:
    return isinstance(scale, Node) and shape(scale) == () and Stage.CONSTANT < stage(scale) < Stage.STEP
