"""conv(GroupNorm(x), W) in e4m3: the norm writes it, and the weights are quantised by output channel.

The norm's unit comes from a bound on its output, so nothing overflows and nothing is calibrated.
"""

import math

import torch
from torch.fx import Graph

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
from compilefast.ops.norm.normalize import e4m3_unit, normalize
from compilefast.passes.fp8.direct_conv import restore_direct_convs
from compilefast.passes.fp8.fp8_linear import require_fp8
from compilefast.passes.fp8.matchers import suits_hopper


def quantize_convs(graph: Graph) -> int:
    restore_direct_convs(graph, lambda operands: _follows_norm(operands) and suits_hopper(operands.x))
    matches = 0
    for node in calls_to(graph, conv_gemm):
        operands = Operands(*arguments(node))
        if not _follows_norm(operands):
            continue
        x, weight = operands.x, operands.weight
        gain, intercept, groups = arguments(x)[4:7]
        require_fp8(spec(x))
        if not _gains(operands):
            continue
        rows, device = shape(weight)[0], spec(x).device

        whole = x.meta.get("whole_shape", shape(x))  # of a patch, the moments are those of the whole map
        unit = emit(x, e4m3_unit, gain, intercept, math.prod(whole[1:]) // groups)
        unit.meta["spec"] = Spec((), torch.float32, device)
        matrix = reshaped(x, weight, (rows, math.prod(shape(weight)[1:])))
        specs = Spec(shape(matrix), fp8.E4M3, device), Spec((rows,), torch.float32, device)
        values, row_scales = emit_outputs(x, specs, quantize_rows, matrix)
        scales = emit(x, aten.mul.Tensor, row_scales, unit)
        scales.meta["spec"] = spec(row_scales)

        node.args = tuple(operands._replace(weight=reshaped(x, values, shape(weight)), scales=scales))
        x.args = (*x.args, unit)
        x.meta["spec"] = spec(x)._replace(dtype=fp8.E4M3)
        matches += 1
    return matches


def _follows_norm(operands: Operands) -> bool:
    """Whether a GroupNorm writes the input for this use alone, and all weights hold still."""
    x = operands.x
    if not is_only_use(x, normalize) or stage(x) is not Stage.STEP or shape(x)[-1] % fp8.ALIGNMENT:
        return False
    return is_static(operands.weight, *arguments(x)[4:6]) and x not in operands[1:]


def _gains(operands: Operands) -> bool:
    """Only our kernels take e4m3, and the plain one is no match for the libraries on a small map."""
    if suits_hopper(operands.x):
        return True
    card = dispatch.card(spec(operands.x).device)
    parts = [shape(part)[-1] for part in (operands.head, operands.tail) if part]
    return plain_conv.pays(card, shape(operands.x)[:3], shape(operands.weight), parts, is_fp8=True)
