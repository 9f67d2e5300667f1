"""Takes a convolution out of Winograd's form again, so that it can run in e4m3.

That form does 4/9 of the arithmetic in 16 bits, and the direct one all of it at twice the rate, with no
transforms. Winograd's own products are no place for e4m3: its outputs are differences of them.
"""

from collections.abc import Callable

from torch.fx import Graph, Node

from compilefast.graph.budget import refund
from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    erase_unused,
    is_call,
    is_only_use,
    is_plain_linear,
    is_static,
    reshaped,
    shape,
    spec,
    stage,
)
from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.conv.library_conv import Operands
from compilefast.ops.conv.taps import dense_taps
from compilefast.ops.conv.winograd_conv import PLAIN, winograd_input, winograd_weights
from compilefast.ops.conv.winograd_output import measured_winograd_output
from compilefast.ops.library import linear_into


def restore_direct_convs(graph: Graph, is_wanted: Callable[[Operands], bool]) -> None:
    for node in calls_to(graph, measured_winograd_output):
        products, _, _, _, *terms = arguments(node)
        if not is_only_use(products, aten.bmm.default) or not terms or terms[0] is None:
            continue
        pixels, transposed = arguments(products)
        if not is_only_use(pixels, winograd_input) or not is_only_use(transposed, aten.permute.default):
            continue
        taps = arguments(transposed)[0]
        if not is_only_use(taps, winograd_weights) or arguments(taps)[1] != PLAIN:
            continue
        operands = Operands(arguments(pixels)[0], arguments(taps)[0], *terms)
        if is_wanted(operands):
            refund(taps)
            weight = emit(taps, dense_taps, operands.weight, shape=shape(operands.weight))
            operands = operands._replace(weight=weight)
            _become_direct(node, _with_shortcut(node, operands))


def _with_shortcut(node: Node, operands: Operands) -> Operands:
    """If the residual is a linear layer over one map's channels, or over two, the convolution computes it."""
    if not is_only_use(operands.residual, aten.reshape.default):
        return operands
    layers = [arguments(operands.residual)[0]]
    if is_only_use(layers[0], linear_into):
        layers.insert(0, arguments(layers[0])[2])
    if len(layers[0].users) > 1 or not is_plain_linear(layers[0]) or stage(layers[0]) is not stage(node):
        return operands
    weight, bias = _whole_weight([arguments(layer)[1] for layer in layers]), arguments(layers[0])[2]
    if not weight or shape(weight)[:1] != shape(operands.bias) or not is_static(weight, bias):
        return operands
    positions = shape(operands.x)[:-1]
    maps = [reshaped(node, x, (*positions, shape(x)[-1])) for x, *_ in map(arguments, layers)]
    if bias:
        operands = operands._replace(bias=emit(node, aten.add.Tensor, operands.bias, bias))
        operands.bias.meta["spec"] = spec(bias)
    return operands._replace(residual=None, head=maps[0], tail=maps[1] if maps[1:] else None, shortcut=weight)


def _whole_weight(parts: list[Node]) -> Node | None:
    """The one matrix that these are, side by side."""
    if len(parts) == 1:
        return parts[0]
    if not all(is_call(part, aten.slice.Tensor) for part in parts):
        return None
    whole, middle = arguments(parts[0])[0], shape(parts[0])[1]
    halves = [[whole, 1, 0, middle, 1], [whole, 1, middle, shape(whole)[1], 1]]
    return whole if list(map(arguments, parts)) == halves else None


def _become_direct(node: Node, operands: Operands) -> None:
    """Both ops return a map and its moments, so the readers stay as they are."""
    replaced = node.all_input_nodes
    node.target, node.args = conv_gemm, tuple(operands)
    for source in replaced:
        erase_unused(source)
