from torch.fx import Graph


def choose_attention(graph: Graph) -> int:
    return 0
