"""linear(x, W, b) + s * up(down(x)) = linear_into(x, W, up_projection(down(x), up, s, b)).

For the LoRAs that `merge_lora` has left. The thin product is bound by memory, so it goes first and only
writes. The layer's own product reads that term while it computes, and can still take GELU.
"""

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    is_call,
    is_plain_linear,
    replace,
    shape,
    stage,
)
from compilefast.ops.library import linear_into, up_projection
from compilefast.passes.linear.matchers import addends, as_low_rank, up_weight


def fuse_low_rank(graph: Graph) -> int:
    return sum(any(_fuse(node, *pair) for pair in addends(node)) for node in calls_to(graph, aten.add.Tensor))


def _fuse(total: Node, base: Node, update: Node) -> bool:
    has_adapter = is_call(base, linear_into)
    if not (has_adapter or is_plain_linear(base)) or len(base.users) != 1 or shape(base) != shape(update):
        return False
    adapter = as_low_rank(update, aten.linear.default)
    # A term of an earlier stage is kept between steps, and must not be overwritten.
    if not adapter or not is_plain_linear(adapter.up) or stage(update) is not stage(base):
        return False
    x, weight, added = arguments(base)
    if arguments(adapter.down)[0] is not x:
        return False
    bias, earlier = (None, added) if has_adapter else (added, None)
    term = emit(total, up_projection, adapter.down, *up_weight(total, adapter), bias, earlier)
    replace(total, emit(total, linear_into, x, weight, term))
    return True
