"""With guidance, a batch's halves are often equal until the prompt comes in, at the first cross-attention.

So a self-attention that follows no other attention compares them on the GPU, and computes one if it can.
An input that is a sequence of tokens is a prompt, or has been through earlier blocks. The halves differ from
the first attention that reads one, so a model with joint attention, or a block by itself, has none to share.
"""

from torch.fx import Graph

from compilefast.graph.nodes import Stage, arguments, aten, calls_to, depending_on, shape, stage
from compilefast.ops.attention.cross_attention import cross_attention, projected_cross_attention
from compilefast.ops.attention.padded_attention import padded_attention
from compilefast.ops.attention.self_attention import guided_self_attention, self_attention

_ATTENTIONS = (
    self_attention,
    cross_attention,
    projected_cross_attention,
    padded_attention,
    aten.scaled_dot_product_attention.default,
)


def share_halves(graph: Graph) -> int:
    attentions = list(calls_to(graph, *_ATTENTIONS))
    if not any(node.target is self_attention for node in attentions):
        return 0
    inputs = (node for node in graph.nodes if node.op == "placeholder" and stage(node) > Stage.WEIGHTS)
    prompted = depending_on((node for node in inputs if len(shape(node)) == 3), graph.nodes)
    attended, matches = depending_on(attentions, graph.nodes), 0
    for node in attentions:
        if node in prompted and stage(node) is Stage.STEP:
            break
        if (
            node.target is self_attention
            and shape(node) == shape(arguments(node)[1])
            and node not in prompted
            and attended.isdisjoint(node.all_input_nodes)
        ):
            node.target = guided_self_attention
            matches += 1
    return matches
