"""Find the 3x3 convolutions that keep a map's size, the upsampling before some, and the parts of a video."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    is_call,
    is_only_use,
    is_static,
    permutation,
    same_dtype,
    shape,
)
from compilefast.ops.library import conv
from compilefast.passes.views import NEAREST

SAME_SIZE = [[1, 1], [1, 1], [1, 1], 1]  # stride, padding, dilation, groups
_VIEWS = aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.select.int


def same_size_convolutions(graph: Graph) -> Iterator[tuple[Node, Node, Node]]:
    """Each with its input and its weight, which depends on weights alone."""
    for node in calls_to(graph, conv):
        x, weight, *geometry = arguments(node)
        if geometry == SAME_SIZE and shape(weight)[2:] == (3, 3) and is_static(weight):
            yield node, x, weight


def before_doubling(x: Node) -> Node | None:
    """The map [N, C, H, W] of which `x` [N, 2H, 2W, C] repeats each pixel."""
    if permutation(x) != [0, 2, 3, 1] or not is_only_use(x.args[0], *NEAREST):
        return None
    small, _, factors = arguments(arguments(x)[0])
    height, width = shape(small)[2:]
    return small if shape(x)[1:3] == (2 * height, 2 * width) and set(factors or [2]) == {2} else None


def joined_frames(video: Node) -> list[Node]:
    """The videos [N, C, T, H, W] that this one joins in time, or else itself."""
    if is_call(video, aten.cat.default):
        parts, dim = arguments(video)
        if dim % 5 == 2 and same_dtype(*parts) and all(len(shape(part)) == 5 for part in parts):
            return list(parts)
    return [video]


def below_views(node: Node) -> Node:
    while is_call(node, *_VIEWS):
        node = arguments(node)[0]
    return node


def lies_channels_last(node: Node) -> bool:
    """Whether it is a view of something that a pass has moved to channels last."""
    while is_call(node, *_VIEWS):
        if permutation(node) in ([0, 3, 1, 2], [0, 4, 1, 2, 3]):
            return True
        node = arguments(node)[0]
    return False
