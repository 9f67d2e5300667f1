"""x + bias + residual is one op. So is x + bias, since PyTorch does not vectorise a broadcast."""

from torch.fx import Graph

from compilefast.graph.nodes import aten, calls_to, emit, replace
from compilefast.ops.linear.bias_residual import bias_residual
from compilefast.passes.linear.matchers import as_residual_terms


def fuse_bias_residual(graph: Graph) -> int:
    matches = 0
    # Backwards, so that the outer add of two takes the inner one with it.
    for node in reversed(list(calls_to(graph, aten.add.Tensor))):
        if node.users and (terms := as_residual_terms(node)).bias is not None:
            replace(node, emit(node, bias_residual, *terms))
            matches += 1
    return matches
