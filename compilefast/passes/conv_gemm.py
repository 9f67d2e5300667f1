"""Not built yet."""

from torch.fx import Graph


def lower_conv3x3(graph: Graph) -> int:
    return 0
