"""layer(x, W) + s * up(down(x)) = layer(x, W + s * up @ down), for linear layers and convolutions.

The sum is a derived weight: it is computed once a loop, and the module's own stays as it is.
"""

from torch.fx import Graph, Node

from compilefast.graph.budget import can_afford
from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    is_only_use,
    is_static,
    permuted,
    replace,
    shape,
)
from compilefast.ops.library import merged_weight
from compilefast.passes.linear.matchers import addends

_POINTWISE_CONV = [[1, 1], [0, 0], [1, 1], 1]  # stride, padding, dilation, groups


def merge_lora(graph: Graph) -> int:
    return sum(
        any(_merge(node, *pair) for pair in addends(node)) for node in calls_to(graph, aten.add.Tensor)
    )


def _merge(total: Node, base: Node, update: Node) -> bool:
    scale = 1.0
    if is_only_use(update, aten.mul.Tensor) and isinstance(update.args[1], int | float):
        update, scale = arguments(update)
    if not is_only_use(base, aten.linear.default, aten.conv2d.default):
        return False
    if not is_only_use(update, base.target) or not is_only_use(update.args[0], base.target):
        return False
    x, weight, bias, *geometry = arguments(base)
    reduced, up, up_bias, *up_geometry = arguments(update)
    down_input, down, down_bias, *down_geometry = arguments(reduced)
    if not (
        down_input is x
        and up_bias is None
        and down_bias is None
        and is_static(weight, down, up)
        and shape(update) == shape(base)
        and shape(down)[1:] == shape(weight)[1:]
        and down_geometry == geometry
        and (
            not geometry or (geometry[-1] == 1 and up_geometry == _POINTWISE_CONV and shape(up)[2:] == (1, 1))
        )
    ):
        return False
    if not can_afford(weight):
        return False
    outputs, inputs, *kernel = shape(weight)
    merged = emit(total, merged_weight, weight, down, up, scale, shape=(outputs, *kernel, inputs))
    if kernel:
        merged = permuted(total, merged, [0, 3, 1, 2])
    replace(total, emit(total, base.target, x, merged, bias, *geometry))  # type: ignore[arg-type]
    return True
