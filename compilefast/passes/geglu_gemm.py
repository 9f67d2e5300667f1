"""geglu(linear(x, W, b)) = linear_geglu(x, W, b): the double-width product never reaches memory."""

from torch.fx import Graph

from compilefast.graph.nodes import arguments, aten, calls_to, emit, is_only_use, replace, shape
from compilefast.ops.geglu import geglu
from compilefast.ops.linear_geglu import linear_geglu


def fuse_geglu_gemm(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, geglu):
        (hidden,) = arguments(node)
        if not is_only_use(hidden, aten.linear.default):
            continue
        x, weight, bias = arguments(hidden)
        if len(shape(weight)) == 2 and (bias is None or shape(bias) == shape(weight)[:1]):
            replace(node, emit(node, linear_geglu, x, weight, bias))
            matches += 1
    return matches
