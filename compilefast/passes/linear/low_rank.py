from torch.fx import Graph


def fuse_low_rank(graph: Graph) -> int:
    return 0
