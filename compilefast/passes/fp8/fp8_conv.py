"""conv(GroupNorm(x), W) in e4m3: the norm writes it, and the weights are quantised by output channel.

The norm's unit comes from a bound on its output, so nothing overflows and nothing is calibrated. The
convolution of an upsampling follows no norm, so its input is measured at each step.
"""

import math
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    Spec,
    Stage,
    arguments,
    aten,
    calls_to,
    emit,
    emit_outputs,
    is_only_use,
    is_static,
    reshaped,
    shape,
    spec,
    stage,
)
from compilefast.ops import dispatch, fp8
from compilefast.ops.conv import plain_conv
from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.conv.library_conv import Operands
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.fp8.quantize_map import quantize_map
from compilefast.ops.norm.normalize import e4m3_unit, normalize
from compilefast.passes.fp8.direct_conv import restore_direct_convs
from compilefast.passes.fp8.fp8_linear import require_fp8
from compilefast.passes.fp8.matchers import suits_hopper

LEAVES_WINOGRAD = True
QUANTIZES_UPSAMPLING = True


def quantize_convs(graph: Graph) -> int:
    if LEAVES_WINOGRAD:
        restore_direct_convs(
            graph, lambda operands: _way_to_e4m3(operands) is not None and suits_hopper(operands.x)
        )
    matches = 0
    for node in calls_to(graph, conv_gemm):
        operands = Operands(*arguments(node))
        if not (quantize_input := _way_to_e4m3(operands)):
            continue
        require_fp8(spec(operands.x))
        if not _gains(operands):
            continue
        weight, (rows, *window) = operands.weight, shape(operands.weight)
        matrix, device = reshaped(node, weight, (rows, math.prod(window))), spec(weight).device
        specs = Spec(shape(matrix), fp8.E4M3, device), Spec((rows,), torch.float32, device)
        values, row_scales = emit_outputs(node, specs, quantize_rows, matrix)
        x, scales = quantize_input(node, operands.x, row_scales)
        node.args = tuple(operands._replace(x=x, weight=reshaped(node, values, shape(weight)), scales=scales))
        matches += 1
    return matches


def _way_to_e4m3(operands: Operands) -> Callable[[Node, Node, Node], list[Node]] | None:
    """A function of the convolution, its input and its weight's scales, for the new input and scales."""
    x = operands.x
    if stage(x) is not Stage.STEP or shape(x)[-1] % fp8.ALIGNMENT or not is_static(operands.weight):
        return None
    if is_only_use(x, normalize) and is_static(*arguments(x)[4:6]) and x not in operands[1:]:
        return _by_its_norm
    # The kernel's tiles must not straddle an upsampling's phases.
    is_upsampling = shape(operands.weight)[1] == 2 and shape(operands.bias)[0] % 128 == 0
    return _by_measuring if QUANTIZES_UPSAMPLING and is_upsampling and suits_hopper(x) else None


def _by_its_norm(conv: Node, x: Node, row_scales: Node) -> list[Node]:
    gain, intercept, groups = arguments(x)[4:7]
    whole = x.meta.get("whole_shape", shape(x))  # of a patch, the moments are those of the whole map
    unit = emit(x, e4m3_unit, gain, intercept, math.prod(whole[1:]) // groups)
    unit.meta["spec"] = spec(row_scales)._replace(shape=())
    scales = emit(conv, aten.mul.Tensor, row_scales, unit)
    scales.meta["spec"] = spec(row_scales)
    x.args = (*x.args, unit)
    x.meta["spec"] = spec(x)._replace(dtype=fp8.E4M3)
    return [x, scales]


def _by_measuring(conv: Node, x: Node, row_scales: Node) -> list[Node]:
    specs = spec(x)._replace(dtype=fp8.E4M3), spec(row_scales)
    return emit_outputs(conv, specs, quantize_map, x, row_scales)


def _gains(operands: Operands) -> bool:
    """Only our kernels take e4m3, and the plain one is no match for the libraries on a small map."""
    if suits_hopper(operands.x):
        return True
    card = dispatch.card(spec(operands.x).device)
    parts = [shape(part)[-1] for part in (operands.head, operands.tail) if part]
    return plain_conv.pays(card, shape(operands.x)[:3], shape(operands.weight), parts, is_fp8=True)
