from torch.fx import Graph


def fuse_gated_residual(graph: Graph) -> int:
    return 0
