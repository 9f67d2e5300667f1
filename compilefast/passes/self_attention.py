"""Not built yet."""

from torch.fx import Graph


def fuse_self_attention(graph: Graph) -> int:
    return 0
