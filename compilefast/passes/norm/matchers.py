"""Norms over the last dimension in any spelling, and calls that return a map with its moments."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compilefast.graph.nodes import Spec, arguments, aten, emit, is_call, shape, spec
from compilefast.ops import dispatch
from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.conv.winograd_output import measured_winograd_output
from compilefast.ops.norm.moments import MAX_IMAGE_ELEMENTS, STRIP, measure
from compilefast.passes.views import after_casts, before_widening, is_float, only_reader


class FoundNorm(NamedTuple):
    result: Node
    x: Node  # before any cast to a wider dtype
    eps: float
    centred: bool  # LayerNorm is, RMSNorm is not
    weight: Node | None = None
    bias: Node | None = None


# The calls at which `as_norm` can find one.
NORM_ANCHORS = (aten.layer_norm.default, aten.rms_norm.default, aten.mean.dim)


def as_norm(anchor: Node) -> FoundNorm | None:
    """The norm that is this call, or is written by hand around it, with the casts and parameters after it."""
    norm = _as_written_rms_norm(anchor) if is_call(anchor, aten.mean.dim) else _as_library_norm(anchor)
    if norm is None or not is_float(norm.x):
        return None
    norm = norm._replace(result=after_casts(norm.result))
    if not norm.weight and not norm.bias and (found := _with_parameter(norm, aten.mul.Tensor)):
        norm = norm._replace(result=found[0], weight=found[1])
    if not norm.bias and (found := _with_parameter(norm, aten.add.Tensor)):
        norm = norm._replace(result=found[0], bias=found[1])
    return norm


def other_operand(node: Node | None, target: Any, known: Node) -> Any:
    """The tensor or number beside `known`, if `node` is that plain add or product."""
    if node is None or not is_call(node, target):
        return None
    left, right, *alpha = arguments(node)
    if alpha not in ([], [1]) or (left is known) == (right is known):
        return None
    return right if left is known else left


def _as_library_norm(node: Node) -> FoundNorm | None:
    if is_call(node, aten.layer_norm.default):
        x, dims, weight, bias, eps, *_ = arguments(node)
    else:
        (x, dims, weight, eps), bias = arguments(node), None
    # The default for `eps` depends on the dtype, in a way that differs between releases of PyTorch.
    if len(dims) != 1 or eps is None:
        return None
    parameters = (each and before_widening(each) for each in (weight, bias))
    return FoundNorm(node, before_widening(x), eps, is_call(node, aten.layer_norm.default), *parameters)


def _as_written_rms_norm(mean: Node) -> FoundNorm | None:
    """x * rsqrt(mean(x ** 2) + eps)."""
    square, dims, keeps_dim, _ = arguments(mean)
    x, padded = _root_of(square), only_reader(mean)
    eps = other_operand(padded, aten.add.Tensor, mean)
    if not x or not padded or not isinstance(eps, int | float) or not keeps_dim:
        return None
    root = only_reader(padded)
    if not root or not shape(x) or list(dims or ()) not in ([-1], [len(shape(x)) - 1]):
        return None
    factor = after_casts(root)
    result = only_reader(factor)
    if is_call(root, aten.rsqrt.default) or (is_call(root, aten.pow.Tensor_Scalar) and root.args[1] == -0.5):
        scaled = other_operand(result, aten.mul.Tensor, factor)
    elif is_call(root, aten.sqrt.default) and result and is_call(result, aten.div.Tensor):
        scaled = result.args[0]
    else:
        return None
    return (
        FoundNorm(result, x, eps, False)
        if result and is_float(scaled) and before_widening(scaled) is x
        else None
    )


def _root_of(square: Node) -> Node | None:
    is_square = (
        is_call(square, aten.square.default)
        or (is_call(square, aten.pow.Tensor_Scalar) and square.args[1] == 2)
        or (is_call(square, aten.mul.Tensor) and square.args[0] is square.args[1])
    )
    return before_widening(square.all_input_nodes[0]) if is_square else None


def _with_parameter(norm: FoundNorm, target: Any) -> tuple[Node, Node] | None:
    """The result after an add or a product with one value a channel, and that vector."""
    reader = only_reader(norm.result)
    vector = other_operand(reader, target, norm.result)
    if not reader or not is_float(vector) or shape(vector) != shape(norm.x)[-1:]:
        return None
    return after_casts(reader), before_widening(vector)


def is_worth_measuring(node: Node) -> bool:
    """Whether the map fills the kernels' blocks and, on a GPU, is of a kind that they take.

    Elsewhere the references run, and take any map.
    """
    sizes, dtype, device = spec(node)
    if len(sizes) < 3 or sizes[-1] < STRIP or sizes[-1] % 8 or 0 in sizes or not dtype.is_floating_point:
        return False
    if device.type != "cuda":
        return True
    return (
        dtype.itemsize == 2
        and math.prod(sizes[1:]) <= MAX_IMAGE_ELEMENTS  # or the reference would copy the map in fp32
        and not dispatch.why_no_kernels(device)
    )


def emit_measured(
    before: Node, target: Callable[..., Any], *args: Any, shape: Sequence[int] | None = None
) -> Node:
    """Insert a call that returns a map and its moments (see `ops/norm/moments.py`), and return the map."""
    pair = emit(before, target, *args)
    pair.meta["spec"] = None
    return emit(before, operator.getitem, pair, 0, shape=shape)


def moments_beside(node: Node) -> Node | None:
    """The moments that came with this map, if any did. Their shape shows one chunk for any number."""
    if not is_call(node, operator.getitem) or not is_call(
        node.args[0], conv_gemm, measure, measured_winograd_output
    ):
        return None
    sizes, dtype, device = spec(node)
    moments = emit(node, operator.getitem, node.args[0], 1)
    moments.meta["spec"] = Spec(
        (sizes[0], sizes[-1], 1, 4), torch.promote_types(dtype, torch.float32), device
    )
    return moments
