"""conv3x3(nearest_2x(x)) = four 2x2 convolutions of x, interleaved.

Each output pixel sees only 2x2 distinct input pixels, so this is 4/9 of the arithmetic, and the
enlarged input is never written.
"""

import math

from torch.fx import Graph

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    is_only_use,
    is_static,
    permutation,
    permuted,
    replace,
    shape,
)
from compilefast.graph.sums import take_bias
from compilefast.ops.library import conv
from compilefast.ops.upsample_conv import interleave_phases, phase_weights

# The weights grow by 16/9, and on smaller maps reading them takes longer than the arithmetic.
MIN_INPUT_PIXELS = 256
_SAME_SIZE_CONV = [[1, 1], [1, 1], [1, 1], 1]  # stride, padding, dilation, groups


def fuse_upsample_conv(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, conv):
        source, weight, *geometry = arguments(node)
        if geometry != _SAME_SIZE_CONV or shape(weight)[2:] != (3, 3) or not is_static(weight):
            continue
        if permutation(source) != [0, 2, 3, 1] or not is_only_use(
            source.args[0], aten.upsample_nearest2d.vec
        ):
            continue
        small, _, factors = arguments(source.args[0])
        batch, inputs, height, width = shape(small)
        doubled = shape(source)[1:3] == (2 * height, 2 * width) and set(factors or [2]) == {2}
        if not doubled or math.prod((batch, height, width)) < MIN_INPUT_PIXELS:
            continue
        result, bias = take_bias(node)
        outputs = 4 * shape(weight)[0]
        kernels = emit(
            result, phase_weights, permuted(result, weight, [0, 2, 3, 1]), shape=(outputs, 2, 2, inputs)
        )
        x, kernels = permuted(result, small, [0, 2, 3, 1]), permuted(result, kernels, [0, 3, 1, 2])
        phases = emit(result, conv, x, kernels, *geometry, shape=(batch, height + 1, width + 1, outputs))
        replace(result, emit(result, interleave_phases, phases, bias))
        matches += 1
    return matches
