"""What depends on the prompt or the control image, but not on the latent, is computed once an image.

That is cross-attention's keys and values, SDXL's added embedding and ControlNet's image embedding.
"""

from torch.fx import Graph

from compilefast.graph.nodes import Stage, aten, is_call, latest_input_stage


def hoist_conditioning(graph: Graph) -> int:
    """Returns the number of matrix products and convolutions that leave the step."""
    matches = 0
    for node in graph.nodes:
        if node.op != "output":
            found = Stage.CONDITIONING if node.meta.get("is_conditioning") else latest_input_stage(node)
            node.meta["stage"] = found
            matches += found is Stage.CONDITIONING and is_call(node, aten.linear.default, aten.conv2d.default)
    return matches
