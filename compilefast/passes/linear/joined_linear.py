"""linear(cat(a, b), W, bias) = linear_into(b, W[:, n:], linear(a, W[:, :n], bias)), where a is n wide.

The concatenation is never written, and cuBLAS reads both parts of the weight where they lie.
"""

import math

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    emit_view,
    is_call,
    is_plain_linear,
    replace,
    shape,
    stage,
)
from compilefast.ops.library import linear_into
from compilefast.passes.linear.matchers import as_two_halves

MIN_ROWS = 256  # Below this, the copy costs no more than the second product's launch.
_ALIGNMENT = 8  # elements: cuBLAS's fast kernels want rows that start on 16 bytes


def split_joined_linears(graph: Graph) -> int:
    matches = 0
    for joined in calls_to(graph, aten.cat.default):
        halves, layers = as_two_halves(joined), list(joined.users)
        if halves and all(_takes_as_input(layer, joined) for layer in layers) and _pays(joined, halves):
            for layer in layers:
                _split(layer, *halves)
            matches += 1
    return matches


def _takes_as_input(layer: Node, joined: Node) -> bool:
    is_linear = is_plain_linear(layer) or is_call(layer, linear_into)
    return is_linear and joined not in arguments(layer)[1:]


def _pays(joined: Node, halves: tuple[Node, Node]) -> bool:
    """The outputs are written and read once more, in place of the input, so they must be well narrower."""
    *rows, width = shape(joined)
    return (
        math.prod(rows) >= MIN_ROWS
        and all(2 * shape(layer)[-1] <= width for layer in joined.users)
        and all(shape(half)[-1] > 0 and shape(half)[-1] % _ALIGNMENT == 0 for half in halves)
        and stage(halves[0]) is stage(joined)  # or the second product would overwrite what is kept
    )


def _split(layer: Node, head: Node, tail: Node) -> None:
    _, weight, added = arguments(layer)
    (outputs, width), middle = shape(weight), shape(head)[-1]
    first, second = (
        emit_view(layer, aten.slice.Tensor, weight, 1, start, end, shape=(outputs, end - start))
        for start, end in ((0, middle), (middle, width))
    )
    partial = emit(layer, layer.target, head, first, added)  # type: ignore[arg-type]
    replace(layer, emit(layer, linear_into, tail, second, partial))
