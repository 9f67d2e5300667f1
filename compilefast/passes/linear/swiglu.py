from torch.fx import Graph


def fuse_swiglu(graph: Graph) -> int:
    return 0
