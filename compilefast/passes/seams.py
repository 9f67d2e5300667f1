"""What is left to fuse between blocks that were rewritten apart.

A cat of the pieces that the previous block split its result into is that result, and a block's last
residual joins the next one's first norm.
"""

from torch.fx import Graph

from compilefast.graph.nodes import arguments, aten, calls_to, emit_outputs, is_call, replace, spec, stage
from compilefast.ops.norm.modulated_norm import (
    fp8_modulated_norm,
    fp8_residual_norm,
    gated_residual,
    modulated_norm,
    residual_norm,
)
from compilefast.passes.fp8.fp8_linear import quantized_specs
from compilefast.passes.simplify import rejoined


def close_seams(graph: Graph) -> None:
    for node in calls_to(graph, aten.cat.default):
        if whole := rejoined(node):
            replace(node, whole)
    for total in calls_to(graph, gated_residual):
        norm = min(total.users)
        if not is_call(norm, modulated_norm, fp8_modulated_norm) or stage(norm) is not stage(total):
            continue
        x, dtype, *fields = arguments(norm)
        if x is not total or dtype != spec(total).dtype or any(field is total for field in fields):
            continue
        operands = *arguments(total), *fields
        if is_call(norm, modulated_norm):
            normed, summed = emit_outputs(norm, (spec(total), spec(total)), residual_norm, *operands)
            replace(norm, normed)
        else:
            specs = (*quantized_specs(spec(total)), spec(total))
            *quantized, summed = emit_outputs(norm, specs, fp8_residual_norm, *operands)
            for result in list(norm.users):
                replace(result, quantized[arguments(result)[1]])
        if total.users:
            replace(total, summed)
