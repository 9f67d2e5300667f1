"""silu(normalize(x, dim=1) * scale * weight + bias) is one op, with or without scale, bias and SiLU."""

from typing import Any

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit_view,
    is_call,
    replace,
    reshaped,
    same_dtype,
    shape,
    spec,
)
from compilefast.ops.norm.channel_norm import channel_norm
from compilefast.passes.conv.channels_last import to_first, to_last
from compilefast.passes.norm.matchers import other_operand
from compilefast.passes.views import after_casts, before_widening, is_float, only_reader


def fuse_channel_norm(graph: Graph) -> int:
    return sum(map(_fuse, calls_to(graph, aten.linalg_vector_norm.default)))


def _fuse(length: Node) -> bool:
    if not (found := _as_normalize(length)):
        return False
    x, result, eps = found
    result, scale = _followed_by(result, aten.mul.Tensor, _is_number)
    result, weight = _followed_by(result, aten.mul.Tensor, _is_one_a_channel)
    result, _ = _followed_by(result, aten.add.Tensor, lambda term, _: term == 0)
    result, bias = _followed_by(result, aten.add.Tensor, _is_one_a_channel)
    reader = only_reader(result)
    has_silu = is_call(reader, aten.silu.default)
    result = reader if reader and has_silu else result
    if weight is None or not same_dtype(x, weight, bias, result):
        return False
    vectors = (each and reshaped(result, each, shape(x)[1:2]) for each in (weight, bias))
    pixels, factor = to_last(result, x), 1.0 if scale is None else scale
    normed = emit_view(result, channel_norm, pixels, *vectors, factor, eps, has_silu, shape=shape(pixels))
    replace(result, to_first(result, normed))
    return True


def _as_normalize(length: Node) -> tuple[Node, Node, float] | None:
    """The map, the result and the least length, if this call is part of `F.normalize` over channels."""
    x, order, dims, keeps_dim, dtype = arguments(length)
    if len(shape(x)) < 4 or (order, list(dims or ()), keeps_dim, dtype) != (2, [1], True, None):
        return None
    divisor = only_reader(length)
    if not divisor or not is_call(divisor, aten.clamp_min.default) or not is_float(x):
        return None
    eps, result = arguments(divisor)[1], only_reader(divisor)
    if result and is_call(result, aten.expand_as.default, aten.expand.default):
        divisor, result = result, only_reader(result)
    if not result or not is_call(result, aten.div.Tensor) or result.args != (x, divisor):
        return None
    return (before_widening(x), after_casts(result), eps) if spec(result) == spec(x) else None


def _followed_by(node: Node, target: Any, is_wanted: Any) -> tuple[Node, Any]:
    """The add or product that alone reads `node`, and its other operand. Or else `node` and None."""
    reader = only_reader(node)
    operand = other_operand(reader, target, node)
    return (reader, operand) if reader and operand is not None and is_wanted(operand, node) else (node, None)


def _is_number(operand: Any, _: Node) -> bool:
    return isinstance(operand, int | float)


def _is_one_a_channel(operand: Any, x: Node) -> bool:
    column = (shape(x)[1], *[1] * (len(shape(x)) - 2))
    return is_float(operand) and shape(operand) in (column, (1, *column))
