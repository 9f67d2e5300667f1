from torch.fx import Graph


def fuse_modulated_norm(graph: Graph) -> int:
    return 0
