"""conv3x3(x, W) = output(input(x) @ weights(W)), in Winograd's form; and so is conv3x3(nearest_2x(x), W).

The products take 4/9 of the arithmetic, but their operands are four times as large as the maps. So it
pays between wide layers, where a pixel is much arithmetic, once the maps outweigh the larger weights.
"""

import torch
from torch.fx import Graph, Node

from compilefast.graph.budget import can_afford
from compilefast.graph.nodes import arguments, aten, emit, is_call, permuted, replace, shape, spec
from compilefast.ops.conv.taps import dense_taps
from compilefast.ops.conv.winograd_conv import (
    DOUBLED,
    PLAIN,
    tile_count,
    winograd_input,
    winograd_weights,
)
from compilefast.ops.conv.winograd_output import winograd_output
from compilefast.passes.conv.matchers import before_doubling, same_size_convolutions

MIN_CHANNELS = 640  # of the output; the input may have half as many
MIN_TILES = 256
# `upsample_conv` moves less memory, so it wins on narrower layers once the products outgrow the cache.
MAX_NARROW_DOUBLED_TILES = 8192


def lower_to_winograd(graph: Graph) -> int:
    matches = 0
    # The more pixels a weight serves, the more each of its bytes gains.
    convolutions = [node for node, *_ in same_size_convolutions(graph)]
    for node in sorted(convolutions, key=lambda node: -tile_count(*shape(node)[:3])):
        x, weight = arguments(node)[:2]
        small = before_doubling(x)
        terms = PLAIN if small is None else DOUBLED
        if _pays(node, weight, is_doubled=small is not None) and can_afford(weight, growth=terms**2 / 9):
            source = x if small is None else permuted(node, small, [0, 2, 3, 1])
            _lower(node, source, weight, terms)
            matches += 1
    return matches


def _pays(node: Node, weight: Node, is_doubled: bool) -> bool:
    outputs, inputs = shape(weight)[:2]
    tiles = tile_count(*shape(node)[:3])
    # In fp32, cuDNN uses the tensor cores by default, and cuBLAS does not.
    if min(2 * inputs, outputs) < MIN_CHANNELS or spec(node).dtype is torch.float32:
        return False
    if is_doubled:
        return outputs >= 2 * MIN_CHANNELS or tiles <= MAX_NARROW_DOUBLED_TILES
    return tiles >= MIN_TILES


def _lower(node: Node, x: Node, weight: Node, terms: int) -> None:
    outputs, inputs = shape(weight)[:2]
    count, tiles = terms**2, tile_count(*shape(node)[:3])
    weight = permuted(node, weight, [0, 2, 3, 1])
    if is_call(weight, dense_taps):  # The transform reads the taps in any order.
        weight = arguments(weight)[0]
    taps = emit(node, winograd_weights, weight, terms, shape=(count, outputs, inputs))
    pixels = emit(node, winograd_input, x, terms, shape=(count, tiles, inputs))
    products = emit(
        node, aten.bmm.default, pixels, permuted(node, taps, [0, 2, 1]), shape=(count, tiles, outputs)
    )
    replace(node, emit(node, winograd_output, products, *shape(node)[:3]))
