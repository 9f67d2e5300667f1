from torch.fx import Graph


def fuse_norm_rope(graph: Graph) -> int:
    return 0
