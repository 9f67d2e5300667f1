"""A UNet's last skip connection joins its first layer's output with what all the deep blocks have made.

That changes slowly from step to step, so it is marked as fit to be used again (the idea of DeepCache,
Ma et al., 2023). It is no identity, and runs only with `step_cache`.
"""

from torch.fx import Graph, Node

from compilefast.errors import Unsupported
from compilefast.graph.nodes import Stage, arguments, aten, calls_to, emit_view, permuted, shape, stage
from compilefast.graph.stages import cached


def mark_deep_features(graph: Graph) -> None:
    order = {node: index for index, node in enumerate(graph.nodes)}
    for join in reversed(list(calls_to(graph, aten.cat.default))):
        parts, dim = arguments(join)
        if dim == 1 and len(parts) == 2 and len(shape(join)) > 2 and {*map(stage, parts)} == {Stage.STEP}:
            deep = max(parts, key=order.__getitem__)
            join.replace_input_with(deep, _cached_channels_last(join, deep))
            return
    raise Unsupported("step_cache found no skip connection in this model")


def _cached_channels_last(before: Node, features: Node) -> Node:
    """That is the layout on both sides of it, once the passes have run."""
    rank = len(shape(features))
    pixels = permuted(before, features, [0, *range(2, rank), 1])
    kept = emit_view(before, cached, pixels, shape=shape(pixels))
    return permuted(before, kept, [0, rank - 1, *range(1, rank - 1)])
