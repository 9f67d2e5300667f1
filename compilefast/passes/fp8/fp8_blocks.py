"""The linear layers on a transformer's residual branches, with weights and inputs in e4m3.

The layers that read one input share its quantised form, and become one product: their e4m3 weights are
copies anyway. For the same reason every LoRA is merged first, and no 16-bit sum is kept.
"""

from collections import defaultdict

from torch.fx import Graph, Node

from compilefast.graph.budget import can_afford_in_e4m3, e4m3_cost
from compilefast.graph.nodes import aten, emit, emit_outputs, emit_view, replace, shape, spec
from compilefast.ops.fp8.fp8_linear import fp8_linear
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.fp8.quantize_activated import quantize_activated
from compilefast.ops.fp8.scaled_mm import library_is_preferred, scaled_mm_linear
from compilefast.ops.library import merged_weight
from compilefast.passes.fp8.fp8_linear import quantized_specs, require_fp8
from compilefast.passes.fp8.layers import Layer, block_layers
from compilefast.passes.fp8.producers import fuse_into_producer, is_activation, is_norm
from compilefast.passes.linear.swiglu import join_gated_layers, separate_gated_layers

# With this many outputs, a kernel that does nothing but quantise the input costs all that the product saves.
BREAK_EVEN_WIDTH = 1280


def quantize_blocks(graph: Graph) -> int:
    """Returns the number of layers."""
    separate_gated_layers(graph)
    groups: dict[tuple[Node, ...], list[Layer]] = defaultdict(list)
    for layer in block_layers(graph):
        require_fp8(spec(layer.result))
        groups[layer.inputs].append(layer)
    wanted = sorted((group for group in groups.values() if _gain(group) > 0), key=_cost_per_gain)
    chosen = [group for group in wanted if can_afford_in_e4m3([layer.weight for layer in group])]
    # Backwards, so that each group finds its inputs as they were.
    chosen.sort(key=lambda group: max(group[0].inputs), reverse=True)
    for quantizer in [_lower(group) for group in chosen]:
        fuse_into_producer(quantizer)
    join_gated_layers(graph)
    return sum(map(len, chosen))


def _gain(group: list[Layer]) -> int:
    """In multiply-adds. A kernel that writes the input anyway quantises it for nothing."""
    first, x = group[0], group[0].inputs[-1]
    readers = sum(1 + len(layer.adapters) for layer in group)
    is_free = (is_norm(x) or is_activation(x)) and len(x.users) <= readers
    width = sum(shape(layer.weight)[0] for layer in group)
    return first.rows * shape(first.weight)[1] * (width if is_free else width - BREAK_EVEN_WIDTH)


def _cost_per_gain(group: list[Layer]) -> float:
    return e4m3_cost([layer.weight for layer in group]) / _gain(group)


def _lower(group: list[Layer]) -> Node:
    """Returns the call that quantises the input."""
    first = group[0]
    *heads, x = first.inputs
    joined = spec(x)._replace(shape=(*shape(x)[:-1], shape(first.weight)[1]))
    quantized = emit_outputs(first.result, quantized_specs(joined), quantize_activated, x, None, None, *heads)
    for has_bias in (True, False):
        if layers := [layer for layer in group if (layer.bias is not None) == has_bias]:
            _multiply(layers, quantized)
    return quantized[0].all_input_nodes[0]


def _multiply(layers: list[Layer], quantized: list[Node]) -> None:
    before = layers[0].result
    (*rows, _), dtype, device = spec(before)
    weight = _stacked(before, [_with_adapters(before, layer) for layer in layers])
    biases = [layer.bias for layer in layers if layer.bias]
    width, depth = shape(weight)
    weights = emit_outputs(before, quantized_specs(spec(weight)), quantize_rows, weight)
    op = scaled_mm_linear if library_is_preferred(depth, width, dtype, device) else fp8_linear
    bias = _stacked(before, biases) if biases else None
    product = emit(before, op, *quantized, *weights, bias, dtype, shape=(*rows, width))
    start = 0
    for layer in layers:
        part, stop = product, start + shape(layer.weight)[0]
        if len(layers) > 1:
            part = emit(layer.result, aten.slice.Tensor, product, -1, start, stop)
        if layer.has_gelu:
            part = emit(layer.result, aten.gelu.default, part, approximate="tanh")
        replace(layer.result, part)
        start = stop


def _with_adapters(before: Node, layer: Layer) -> Node:
    weight = layer.weight
    for (downs, dim, start, stop), up, scale in layer.adapters:
        down = emit_view(
            before, aten.slice.Tensor, downs, dim, start, stop, shape=(stop - start, shape(weight)[1])
        )
        weight = emit(before, merged_weight, weight, down, up, scale, shape=shape(weight))
    return weight


def _stacked(before: Node, parts: list[Node]) -> Node:
    if len(parts) == 1:
        return parts[0]
    size = sum(shape(part)[0] for part in parts)
    return emit(before, aten.cat.default, parts, shape=(size, *shape(parts[0])[1:]))
