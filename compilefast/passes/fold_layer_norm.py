"""Not built yet."""

from torch.fx import Graph


def fold_layer_norm(graph: Graph) -> int:
    return 0
