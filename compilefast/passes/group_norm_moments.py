"""Not built yet."""

from torch.fx import Graph


def emit_moments(graph: Graph) -> int:
    return 0
