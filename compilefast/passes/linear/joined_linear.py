from torch.fx import Graph


def split_joined_linears(graph: Graph) -> int:
    return 0
