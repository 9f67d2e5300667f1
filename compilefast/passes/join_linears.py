"""linear(x + linear(h, A), B, b) = linear(cat(h, x), cat(B @ A, B), b): the same arithmetic in one GEMM.

That is a transformer's last feed-forward layer and its output projection. The GEGLU that makes h from x
writes the two side by side.
"""

import math

from torch.fx import Graph

from compilefast.graph.nodes import arguments, aten, calls_to, emit, is_call, replace, reshaped, shape, spec
from compilefast.ops.library import linear_into
from compilefast.ops.normed_linear import fuses_geglu, normed_linear_geglu
from compilefast.passes.linears import next_layer


def join_linears(graph: Graph) -> int:
    matches = 0
    for geglu in calls_to(graph, normed_linear_geglu):
        *operands, _ = arguments(geglu)
        *pixels, hidden = shape(geglu)
        # Only the fused kernel writes the copy of x for next to nothing.
        first = fuses_geglu(math.prod(pixels), hidden, spec(geglu).device) and next_layer(geglu)
        if not first or not is_call(first, linear_into) or arguments(first)[2] is not operands[0]:
            continue
        second = next_layer(first)
        # A wider second layer would make the joined one more work.
        if not second or not is_call(second, aten.linear.default) or shape(second)[-1] > shape(first)[-1]:
            continue
        (_, inner, _), (_, outer, bias) = arguments(first), arguments(second)
        (*rows, width), depth = shape(second), sum(shape(inner))
        product = emit(second, aten.mm.default, outer, inner, shape=(width, shape(inner)[1]))
        weight = emit(second, aten.cat.default, [product, outer], 1, shape=(width, depth))
        both = emit(geglu, normed_linear_geglu, *operands, True, shape=(*pixels, depth))
        replace(
            second, emit(second, aten.linear.default, reshaped(second, both, (*rows, depth)), weight, bias)
        )
        matches += 1
    return matches
