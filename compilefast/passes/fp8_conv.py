"""Not built yet."""

from torch.fx import Graph


def quantize_convs(graph: Graph) -> int:
    return 0
