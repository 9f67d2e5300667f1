"""Find the 3x3 convolutions that keep a map's size, and the upsampling before some of them."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from compilefast.graph.nodes import arguments, aten, calls_to, is_only_use, is_static, permutation, shape
from compilefast.ops.library import conv

SAME_SIZE = [[1, 1], [1, 1], [1, 1], 1]  # stride, padding, dilation, groups


def same_size_convolutions(graph: Graph) -> Iterator[tuple[Node, Node, Node]]:
    """Each with its input and its weight, which depends on weights alone."""
    for node in calls_to(graph, conv):
        x, weight, *geometry = arguments(node)
        if geometry == SAME_SIZE and shape(weight)[2:] == (3, 3) and is_static(weight):
            yield node, x, weight


def before_doubling(x: Node) -> Node | None:
    """The map [N, C, H, W] of which `x` [N, 2H, 2W, C] repeats each pixel."""
    if permutation(x) != [0, 2, 3, 1] or not is_only_use(x.args[0], aten.upsample_nearest2d.vec):
        return None
    small, _, factors = arguments(arguments(x)[0])
    height, width = shape(small)[2:]
    return small if shape(x)[1:3] == (2 * height, 2 * width) and set(factors or [2]) == {2} else None
