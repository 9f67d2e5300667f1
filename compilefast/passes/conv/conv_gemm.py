"""A 3x3 convolution, its bias and the add after it are one op. That adds a time embedding, a residual, or a
resnet's 1x1 shortcut, which it computes from the two halves of the skip concatenation.

So are the 2x2 convolution and the interleaving that `upsample_conv` leaves.
"""

import math

from torch.fx import Graph, Node

from compilefast.graph.budget import refund
from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    is_call,
    is_only_use,
    is_plain_linear,
    permuted,
    replace,
    reshaped,
    same_dtype,
    shape,
    stage,
)
from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.conv.library_conv import Operands
from compilefast.ops.conv.taps import dense_taps
from compilefast.ops.conv.upsample_conv import interleave_phases
from compilefast.ops.library import conv
from compilefast.passes.conv.matchers import SAME_SIZE
from compilefast.passes.linear.matchers import addends, as_two_halves, take_bias
from compilefast.passes.norm.matchers import emit_measured, is_worth_measuring

# From this many output channels for each pixel, a convolution's time goes into reading its weight.
CHANNELS_PER_PIXEL = 8


def lower_conv3x3(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, conv):
        x, weight, *geometry = arguments(node)
        result, bias = _with_bias(node, shape(weight)[2:])
        if geometry != SAME_SIZE or bias is None or not same_dtype(x, weight, bias):
            continue
        if not is_worth_measuring(x) or not is_worth_measuring(result):
            continue
        operands = Operands(x, permuted(result, weight, [0, 2, 3, 1]), bias)
        result, operands = _with_next_add(result, operands)
        replace(result, emit_measured(result, conv_gemm, *_without_needless_copy(operands)))
        matches += 1
    return matches


def _without_needless_copy(operands: Operands) -> Operands:
    """Such a weight is as fast where it lies, and those of a UNet's smallest maps are a third of it."""
    weight, pixels = operands.weight, math.prod(shape(operands.x)[:-1])
    if operands.head or not is_call(weight, dense_taps) or pixels * CHANNELS_PER_PIXEL > shape(weight)[0]:
        return operands
    refund(weight)
    return operands._replace(weight=arguments(weight)[0])


def _with_bias(node: Node, kernel: tuple[int, ...]) -> tuple[Node, Node | None]:
    reader = next(iter(node.users))
    if kernel == (2, 2) and len(node.users) == 1 and is_call(reader, interleave_phases):
        return reader, arguments(reader)[1]
    return take_bias(node) if kernel == (3, 3) else (node, None)


def _with_next_add(result: Node, operands: Operands) -> tuple[Node, Operands]:
    total = next(iter(result.users))
    others = [other for mine, other in addends(total) if mine is result and other is not result]
    if (
        len(result.users) > 1
        or not others
        or shape(total) != shape(result)
        or stage(total) is not stage(result)
    ):
        return result, operands
    (other,) = others
    if shape(other)[1:] == (1, 1, shape(total)[-1]):
        return total, operands._replace(shift=reshaped(total, other, (shape(other)[0], shape(total)[-1])))
    if shape(other) != shape(total):
        return result, operands
    return total, _with_shortcut(total, other, operands) or operands._replace(residual=other)


def _with_shortcut(total: Node, other: Node, operands: Operands) -> Operands | None:
    product = arguments(other)[0] if is_only_use(other, aten.reshape.default) else None
    if not product or len(product.users) > 1 or not is_plain_linear(product):
        return None
    rows, weight, bias = arguments(product)
    positions = shape(total)[:-1]
    if stage(product) is not stage(total) or shape(operands.x)[:-1] != positions:
        return None
    if shape(product)[-1] != shape(total)[-1] or not same_dtype(total, rows, weight, bias):
        return None
    source = reshaped(total, rows, (*positions, shape(rows)[-1]))
    head, tail = as_two_halves(source) or (source, None)
    if bias is not None:
        operands = operands._replace(
            bias=emit(total, aten.add.Tensor, operands.bias, bias, shape=shape(bias))
        )
    return operands._replace(head=head, tail=tail, shortcut=weight)
