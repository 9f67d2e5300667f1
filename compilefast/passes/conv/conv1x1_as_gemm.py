"""conv(x, W[O, I, 1, 1]) + b = linear(x, W[O, I], b): with channels last, cuBLAS adds the bias for free."""

import math

from torch.fx import Graph

from compilefast.graph.nodes import arguments, aten, calls_to, emit, replace, reshaped, shape
from compilefast.ops.library import conv
from compilefast.passes.linear.matchers import take_bias


def lower_conv1x1(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, conv):
        x, weight, stride, padding, _, groups = arguments(node)
        outputs, inputs, *kernel = shape(weight)
        if set(kernel) != {1} or set(stride) != {1} or any(padding) or groups != 1:
            continue
        result, bias = take_bias(node)
        pixels = math.prod(shape(x)[:-1])
        rows, matrix = reshaped(result, x, (pixels, inputs)), reshaped(result, weight, (outputs, inputs))
        product = emit(result, aten.linear.default, rows, matrix, bias, shape=(pixels, outputs))
        replace(result, reshaped(result, product, shape(result)))
        matches += 1
    return matches
