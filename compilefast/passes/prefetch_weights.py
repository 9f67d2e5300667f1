"""A step reads each weight once, so every product starts by waiting for memory, which idles before it.

So the kernels since the product before are each told of the weight, and ask for a share of it.
"""

import math

from torch.fx import Graph, Node

from compilefast.graph.nodes import Stage, arguments, aten, is_static, shape, stage
from compilefast.ops.attention.cross_attention import cross_attention, projected_cross_attention
from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.conv.winograd_conv import winograd_input
from compilefast.ops.library import conv, linear_into
from compilefast.ops.linear.linear_geglu import linear_geglu
from compilefast.ops.norm.layer_norm import layer_norm
from compilefast.ops.norm.normalize import normalize
from compilefast.ops.prefetch import Upcoming

# Each has its weight second.
PRODUCTS = (
    aten.linear.default,
    aten.bmm.default,
    linear_into,
    linear_geglu,
    projected_cross_attention,
    conv,
    conv_gemm,
)
# Each takes `upcoming`.
ASKERS = (layer_norm, normalize, winograd_input, cross_attention, projected_cross_attention, linear_geglu)


def prefetch_weights(graph: Graph) -> int:
    askers: list[Node] = []
    matches = 0
    for node in graph.nodes:
        if node.op != "call_function" or stage(node) is not Stage.STEP:
            continue
        if node.target in PRODUCTS:
            if askers and (rows := _weight_rows(node)):
                _tell(askers, arguments(node)[1], rows)
                matches += 1
            askers = []
        if node.target in ASKERS:
            askers.append(node)
    return matches


def _weight_rows(product: Node) -> int:
    """0 if the second operand is no weight."""
    weight = arguments(product)[1]
    sizes = shape(weight)
    if not is_static(weight) or len(sizes) < 2 or not math.prod(sizes):
        return 0
    return sizes[0] * sizes[2] if product.target is aten.bmm.default else sizes[0]


def _tell(askers: list[Node], weight: Node, rows: int) -> None:
    _move_before(weight, askers[0])
    for turn, asker in enumerate(askers):
        asker.update_kwarg("upcoming", Upcoming(weight, rows, turn))  # type: ignore[arg-type]


def _move_before(derived: Node, reader: Node) -> None:
    if derived > reader:
        for source in derived.all_input_nodes:
            _move_before(source, reader)
        reader.prepend(derived)
