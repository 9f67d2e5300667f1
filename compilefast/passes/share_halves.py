"""With guidance, a batch's halves are often equal until the prompt comes in, at the first cross-attention.

So a self-attention that follows no other attention compares them on the GPU, and computes one if it can.
"""

from torch.fx import Graph, Node

from compilefast.graph.nodes import aten
from compilefast.ops.cross_attention import cross_attention, projected_cross_attention
from compilefast.ops.self_attention import guided_self_attention, self_attention

_ATTENTIONS = (
    self_attention,
    cross_attention,
    projected_cross_attention,
    aten.scaled_dot_product_attention.default,
)


def share_halves(graph: Graph) -> int:
    matches = 0
    attended: set[Node] = set()
    for node in graph.nodes:
        if not attended.isdisjoint(node.all_input_nodes):
            attended.add(node)
        elif node.target in _ATTENTIONS:
            attended.add(node)
            if node.target is self_attention:
                node.target = guided_self_attention
                matches += 1
    return matches
