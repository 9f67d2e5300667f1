"""Whether a program's launches may outlast its kernels, so that it is worth a CUDA graph's memory."""

import math

import torch
from torch.fx import Graph, Node

from compilefast.graph.nodes import arguments, aten, calls_to, shape
from compilefast.ops.dispatch import card

# What an H100 computes while Python launches one op, which takes about 100 microseconds on a server.
_OPERATIONS_IN_A_LAUNCH = 8e10
_RATE_BY_WARPS = 0.25  # of that, on the cards that multiply so
_PRODUCTS = (aten.linear.default, aten.conv2d.default, aten.conv3d.default)


def operations_in(graph: Graph) -> int:
    """Before the passes, and outside any blocks that it calls."""
    attentions = calls_to(graph, aten.scaled_dot_product_attention.default)
    return sum(map(_of_product, calls_to(graph, *_PRODUCTS))) + sum(map(_of_attention, attentions))


def is_short(operations: int, launches: int, gpu: torch.device | None, in_loop: bool) -> bool:
    """Outside a loop, the host has a head start from the model before."""
    rate = _RATE_BY_WARPS if gpu and card(gpu).multiplies_by_warps else 1
    return operations < _OPERATIONS_IN_A_LAUNCH * rate * launches * (1 if in_loop else 0.5)


def _of_product(product: Node) -> int:
    return 2 * math.prod(shape(product)) * math.prod(shape(arguments(product)[1])[1:])


def _of_attention(attention: Node) -> int:
    keys = shape(arguments(attention)[1])[-2]
    return 4 * math.prod(shape(attention)) * keys
