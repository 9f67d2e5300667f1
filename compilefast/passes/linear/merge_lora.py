"""layer(x, W) + s * up(down(x)) = layer(x, W + s * up @ down), for linear layers and convolutions.

The sum is a derived weight: it is computed once a loop, and the module's own stays as it is.
"""

import math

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
from compilefast.passes.linear.matchers import LowRank, addends, as_low_rank, up_weight

_POINTWISE_CONV = [[1, 1], [0, 0], [1, 1], 1]  # stride, padding, dilation, groups


def merge_lora(graph: Graph) -> int:
    adapters = [
        (total, update, adapter)
        for total in calls_to(graph, aten.add.Tensor)
        for _, update in addends(total)
        for layer in (aten.linear.default, aten.conv2d.default)
        if (adapter := as_low_rank(update, layer))
    ]
    # The sort is stable, so one layer's adapters keep their order.
    adapters.sort(key=lambda found: _cost_per_gain(found[2]))
    return sum(
        any(_merge(total, base, adapter) for base, other in addends(total) if other is update)
        for total, update, adapter in adapters
        if total.users
    )


def _cost_per_gain(adapter: LowRank) -> float:
    """Merging copies the weight, and saves a pass over the output."""
    down, up = arguments(adapter.down)[1], arguments(adapter.up)[1]
    return shape(up)[0] * math.prod(shape(down)[1:]) / max(math.prod(shape(adapter.up)), 1)


def _merge(total: Node, base: Node, adapter: LowRank) -> bool:
    if not is_only_use(base, adapter.up.target):
        return False
    x, weight, bias, *geometry = arguments(base)
    _, up, _, *up_geometry = arguments(adapter.up)
    down_input, down, _, *down_geometry = arguments(adapter.down)
    if not (
        down_input is x
        and is_static(weight, down, up)
        and shape(adapter.up) == shape(base)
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
    merged = emit(
        total, merged_weight, weight, down, *up_weight(total, adapter), shape=(outputs, *kernel, inputs)
    )
    if kernel:
        merged = permuted(total, merged, [0, 3, 1, 2])
    replace(total, emit(total, base.target, x, merged, bias, *geometry))  # type: ignore[arg-type]
    return True
