"""With guidance, a batch's halves are often equal until the prompt comes in, at the first cross-attention.

So a self-attention that follows no other attention compares them on the GPU, and computes one if it can.
"""

from torch.fx import Graph

from compilefast.graph.nodes import aten, calls_to, depending_on
from compilefast.ops.attention.cross_attention import cross_attention, projected_cross_attention
from compilefast.ops.attention.self_attention import guided_self_attention, self_attention

_ATTENTIONS = (
    self_attention,
    cross_attention,
    projected_cross_attention,
    aten.scaled_dot_product_attention.default,
)


def share_halves(graph: Graph) -> int:
    attended = depending_on(calls_to(graph, *_ATTENTIONS), graph.nodes)
    first = [node for node in calls_to(graph, self_attention) if attended.isdisjoint(node.all_input_nodes)]
    for node in first:
        node.target = guided_self_attention
    return len(first)
