"""layer_norm(x + bias + residual) is one op, which also returns the sum."""

from torch.fx import Graph

from compilefast.graph.nodes import arguments, aten, calls_to, emit, emit_pair, is_static, replace, same_dtype
from compilefast.ops.norm.layer_norm import layer_norm, skip_layer_norm
from compilefast.passes.linear.matchers import as_residual_terms


def fuse_layer_norm(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, aten.layer_norm.default):
        total, normalized_shape, weight, bias, eps, *_ = arguments(node)
        if len(normalized_shape) != 1 or not same_dtype(node, total, weight, bias):
            continue
        x, pre_bias, residual = as_residual_terms(total)
        if len(total.users) == 1 and residual is None:
            replace(node, emit(node, layer_norm, x, weight, bias, eps, pre_bias))
        elif x is not total and is_static(weight, bias):
            normed, new_total = emit_pair(total, skip_layer_norm, x, weight, bias, eps, pre_bias, residual)
            replace(total, new_total)
            replace(node, normed)
        else:
            replace(node, emit(node, layer_norm, total, weight, bias, eps))
        matches += 1
    return matches
