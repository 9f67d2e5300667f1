"""conv3x3(nearest_2x(x)) = four 2x2 convolutions of x, interleaved.

Each output pixel sees only 2x2 distinct input pixels, so this is 4/9 of the arithmetic, and the
enlarged input is never written.
"""

from torch.fx import Graph

from compilefast.graph.budget import can_afford
from compilefast.graph.nodes import (
    emit,
    permuted,
    replace,
    shape,
)
from compilefast.ops.conv.upsample_conv import interleave_phases, phase_weights
from compilefast.ops.library import conv
from compilefast.passes.conv.matchers import SAME_SIZE, before_doubling, same_size_convolutions
from compilefast.passes.linear.matchers import take_bias

# The weights grow by 16/9, and on smaller maps reading them takes longer than the arithmetic.
MIN_INPUT_PIXELS = 256


def fuse_upsample_conv(graph: Graph) -> int:
    matches = 0
    for node, source, weight in same_size_convolutions(graph):
        small = before_doubling(source)
        if small is None:
            continue
        batch, inputs, height, width = shape(small)
        if batch * height * width < MIN_INPUT_PIXELS or not can_afford(weight, growth=16 / 9):
            continue
        result, bias = take_bias(node)
        outputs = 4 * shape(weight)[0]
        kernels = emit(
            result, phase_weights, permuted(result, weight, [0, 2, 3, 1]), shape=(outputs, 2, 2, inputs)
        )
        x, kernels = permuted(result, small, [0, 2, 3, 1]), permuted(result, kernels, [0, 3, 1, 2])
        phases = emit(result, conv, x, kernels, *SAME_SIZE, shape=(batch, height + 1, width + 1, outputs))
        replace(result, emit(result, interleave_phases, phases, bias))
        matches += 1
    return matches
