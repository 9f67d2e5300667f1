"""A linear layer as the model has it, whatever the 16-bit passes have made of it, and which are in blocks."""

import math
from typing import NamedTuple

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    Stage,
    arguments,
    aten,
    depending_on,
    is_call,
    is_only_use,
    is_static,
    same_dtype,
    shape,
    stage,
)
from compilefast.ops import fp8
from compilefast.ops.library import linear_gelu, linear_gelu_into, linear_into, up_projection
from compilefast.ops.norm.modulated_norm import gated_residual, modulated_norm, residual_norm
from compilefast.passes.linear.matchers import addends
from compilefast.passes.views import Piece, as_piece

_WITH_BIAS = (aten.linear.default, linear_gelu)
_WITH_TERM = (linear_into, linear_gelu_into)
MAX_ASPECT = 16  # A thinner weight is an adapter's or a router's, and its product is bound by memory.


class Adapter(NamedTuple):
    down: Piece  # some rows of a weight, since several adapters' may be packed
    up: Node
    scale: float


class Layer(NamedTuple):
    result: Node
    inputs: tuple[Node, ...]  # one, or two to be joined
    weight: Node
    bias: Node | None
    adapters: tuple[Adapter, ...] = ()

    @property
    def has_gelu(self) -> bool:
        return is_call(self.result, linear_gelu, linear_gelu_into)

    @property
    def rows(self) -> int:
        return math.prod(shape(self.result)[:-1])


def block_layers(graph: Graph) -> list[Layer]:
    """Those that lie on a branch: after a residual stream, and before the add that rejoins it.

    Embedders come before any stream, and the output layer after the last add. Modulation comes in as a gate,
    a scale or a shift, which are not followed. None of that needs more of the model than one block.
    """
    streams, pending = _streams_and_branches(graph)
    after_stream = depending_on(streams, graph.nodes) if streams else set()
    layers, seen = [], set(streams)
    while pending:
        if (node := pending.pop()) in seen or node not in after_stream:
            continue
        seen.add(node)
        if is_call(node, modulated_norm, residual_norm):
            pending.append(arguments(node)[0])
        elif layer := as_layer(node):
            layers.append(layer)
            pending.extend(layer.inputs)
        else:
            pending.extend(node.all_input_nodes)
    return sorted(filter(_suits_fp8, layers), key=lambda layer: layer.result)


def _streams_and_branches(graph: Graph) -> tuple[set[Node], list[Node]]:
    streams: set[Node] = set()
    branches = []
    for node in graph.nodes:
        if is_call(node, gated_residual, residual_norm):
            stream, _, branch, *_ = arguments(node)
            sums = [node] if is_call(node, gated_residual) else [y for y in node.users if y.args[1] == 1]
            streams.update((stream, *sums))
            branches.append(branch)
        for stream, branch in addends(node) if streams else ():
            if stream in streams and shape(stream) == shape(branch):
                streams.add(node)
                branches.append(branch)
    return streams, branches


def _suits_fp8(layer: Layer) -> bool:
    parameters = [layer.weight, layer.bias]
    parameters += [each for adapter in layer.adapters for each in (adapter.down.whole, adapter.up)]
    sides = shape(layer.weight)
    return (
        stage(layer.result) is Stage.STEP
        and math.prod(shape(layer.result)[1:-1]) > 1  # tokens: an image's one row is an embedding
        and is_static(*parameters)
        and same_dtype(layer.result, *layer.inputs, *parameters)
        and all(side % fp8.ALIGNMENT == 0 for side in sides)
        and 0 < max(sides) <= MAX_ASPECT * min(sides)
    )


def as_layer(node: Node) -> Layer | None:
    if not is_call(node, *_WITH_BIAS, *_WITH_TERM):
        return None
    x, weight, added = arguments(node)
    if len(shape(weight)) != 2:
        return None
    if is_call(node, *_WITH_TERM) and (whole := _joined_weight(added, weight)):
        return _with_added(Layer(node, (arguments(added)[0], x), whole, None), added)
    return _with_added(Layer(node, (x,), weight, None), node)


def _joined_weight(partial: Node, second: Node) -> Node | None:
    """The weight whose other columns `partial` has multiplied, as `joined_linear` leaves it."""
    if not is_only_use(partial, aten.linear.default, linear_into):
        return None
    head, tail = as_piece(arguments(partial)[1]), as_piece(second)
    if not head or not tail or len(shape(head.whole)) != 2:
        return None
    whole, middle = head.whole, head.stop
    return whole if (head, tail) == ((whole, 1, 0, middle), (whole, 1, middle, shape(whole)[1])) else None


def _with_added(layer: Layer, first: Node) -> Layer | None:
    """What the layer's first product adds: a bias, or the terms that `low_rank` has made of adapters."""
    added = arguments(first)[2]
    if is_call(first, *_WITH_BIAS):
        return layer._replace(bias=added) if not added or shape(added) == shape(layer.weight)[:1] else None
    while added:
        if not is_only_use(added, up_projection):
            return None
        reduced, up, scale, bias, added = arguments(added)
        if not (down := _down_weight(reduced, layer.inputs)):
            return None
        layer = layer._replace(bias=bias, adapters=(Adapter(down, up, scale), *layer.adapters))
    return layer


def _down_weight(reduced: Node, inputs: tuple[Node, ...]) -> Piece | None:
    last = len(shape(reduced)) - 1
    part = as_piece(reduced) or Piece(reduced, last, 0, shape(reduced)[-1])
    down = as_layer(part.whole)
    if not down or part.dim != last or down.inputs != inputs or down.bias or down.adapters or down.has_gelu:
        return None
    return Piece(down.weight, 0, part.start, part.stop)
