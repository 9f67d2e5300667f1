from torch.fx import Graph


def quantize_blocks(graph: Graph) -> int:
    return 0
