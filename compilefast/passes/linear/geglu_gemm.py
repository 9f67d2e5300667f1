"""geglu(linear(x, W, b)) = linear_geglu(x, W, b): the double-width product never reaches memory."""

from torch.fx import Graph

from compilefast.graph.nodes import (
    arguments,
    calls_to,
    emit,
    is_plain_linear,
    replace,
)
from compilefast.ops.linear.geglu import geglu
from compilefast.ops.linear.linear_geglu import linear_geglu


def fuse_geglu_gemm(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, geglu):
        (hidden,) = arguments(node)
        if len(hidden.users) == 1 and is_plain_linear(hidden):
            replace(node, emit(node, linear_geglu, *arguments(hidden)))
            matches += 1
    return matches
