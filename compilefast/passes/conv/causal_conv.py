"""conv3d(pad(cat(cache, x))) + residual is one op with channels last, which joins and pads nothing.

Taps that meet only frames of zeros are dropped, so for a lone first frame the convolution is a 2-D one.
A 1x1x1 convolution is a linear layer.
"""

import math

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    emit_view,
    is_call,
    replace,
    reshaped,
    same_dtype,
    shape,
    spec,
    stage,
)
from compilefast.ops.conv.causal_conv import causal_conv
from compilefast.passes.conv.channels_last import to_first, to_last
from compilefast.passes.conv.matchers import joined_frames
from compilefast.passes.linear.matchers import addends
from compilefast.passes.views import is_float, only_reader


def fuse_causal_conv(graph: Graph) -> int:
    return sum(map(_fuse, calls_to(graph, aten.conv3d.default)))


def _fuse(node: Node) -> bool:
    padded, weight, bias, stride, padding, dilation, groups = arguments(node)
    if len(shape(node)) != 5 or {*stride, *dilation, groups} != {1} or 0 in shape(node):
        return False
    x, (left, right, top, bottom, zeros, after) = _before_padding(padded)
    _, _, taps, side, other_side = shape(weight)
    in_time, down, across = padding * 3 if len(padding) == 1 else padding
    borders = {left + across, right + across, top + down, bottom + down}
    if side != other_side or borders != {(side - 1) / 2} or in_time or after or zeros >= taps:
        return False
    if not is_float(x) or not same_dtype(node, x, weight, bias):
        return False
    if taps == side == 1:
        return _as_linear(node, x, weight, bias)

    result, residual = _with_residual(node)
    if (unused := taps - shape(x)[2]) > 0:
        sizes = (*shape(weight)[:2], taps - unused, side, side)
        weight, zeros = emit_view(result, aten.slice.Tensor, weight, 2, unused, shape=sizes), zeros - unused
    earlier, x = parts if len(parts := joined_frames(x)) == 2 else (None, x)
    earlier, residual = (each and to_last(result, each) for each in (earlier, residual))
    x, weight = to_last(result, x), to_last(result, weight)
    videos, outputs, *space = shape(node)
    y = emit(result, causal_conv, x, earlier, zeros, weight, bias, residual, shape=(videos, *space, outputs))
    replace(result, to_first(result, y))
    return True


def _before_padding(node: Node) -> tuple[Node, list[int]]:
    """What `node` surrounds with zeros, and their number on each side of the last three dimensions."""
    if is_call(node, aten.pad.default):
        x, amounts, mode, value = arguments(node)
        if mode == "constant" and not value and len(amounts) <= 6 and min(amounts, default=0) >= 0:
            return x, [*amounts, *[0] * (6 - len(amounts))]
    return node, [0] * 6


def _with_residual(node: Node) -> tuple[Node, Node | None]:
    total = only_reader(node)
    for mine, other in addends(total):
        if total and mine is node and other is not node and spec(other) == spec(node):
            return (total, other) if stage(total) is stage(node) else (node, None)
    return node, None


def _as_linear(node: Node, x: Node, weight: Node, bias: Node | None) -> bool:
    videos, outputs, *space = shape(node)
    pixels, inputs = videos * math.prod(space), shape(x)[1]
    rows = reshaped(node, to_last(node, x), (pixels, inputs))
    matrix = reshaped(node, weight, (outputs, inputs))
    product = emit(node, aten.linear.default, rows, matrix, bias, shape=(pixels, outputs))
    replace(node, to_first(node, reshaped(node, product, (videos, *space, outputs))))
    return True
