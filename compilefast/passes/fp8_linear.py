"""Not built yet."""

from torch.fx import Graph


def quantize_linears(graph: Graph) -> int:
    return 0
