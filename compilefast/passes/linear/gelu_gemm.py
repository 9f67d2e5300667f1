from torch.fx import Graph


def fuse_gelu_gemm(graph: Graph) -> int:
    return 0
