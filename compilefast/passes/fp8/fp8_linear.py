"""A UNet's transformer blocks' linear layers, with weights and inputs in e4m3.

Whatever writes a layer's input also quantises it: the LayerNorm, GEGLU or attention. The stream between the
layers and the layers around the blocks stay in the model's own dtype. So does a self-attention that has no
FP8 kernel, with its output layer, where a kernel to quantise the input costs all that the GEMM saves.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from compilefast.errors import Failed
from compilefast.graph.nodes import (
    Spec,
    Stage,
    arguments,
    aten,
    calls_to,
    emit,
    emit_outputs,
    is_call,
    replace,
    reshaped,
    shape,
    spec,
    stage,
)
from compilefast.ops import fp8
from compilefast.ops.attention.cross_attention import (
    cross_attention,
    fp8_cross_attention,
    projected_cross_attention,
)
from compilefast.ops.fp8.fp8_linear import GROUP, fp8_linear, fp8_linear_geglu, fp8_linear_into
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.library import in_e4m3_range, linear_into
from compilefast.ops.linear.linear_geglu import linear_geglu
from compilefast.ops.norm.layer_norm import fp8_layer_norm, layer_norm
from compilefast.ops.operands import cdiv
from compilefast.passes.fp8.attention import attention_after, emit_attention
from compilefast.passes.fp8.matchers import next_layer, projection_of, weight_and_bias


def quantize_linears(graph: Graph) -> int:
    """Returns the number of GEMMs."""
    matches = 0
    for norm in calls_to(graph, layer_norm):
        if not (projection := projection_of(norm)):
            continue
        require_fp8(spec(norm))
        if is_call(projection, linear_geglu):
            matches += _feed_forward(norm, projection)
        elif is_call(projection, projected_cross_attention):
            matches += _cross_attention(norm, projection)
        elif attention := attention_after(norm, projection):
            matches += _self_attention(norm, projection, attention)
        else:
            replace(projection, emit(projection, fp8_linear, *_operands(norm, projection)))
            matches += 1
    return matches


def require_fp8(activation: Spec) -> None:
    """A model that cannot run in FP8 falls back with a reason, and not quietly to its own precision."""
    if reason := fp8.why_unfit(activation.device):
        raise Failed(f"{fp8.REQUIREMENT}, but {reason}")
    if activation.device.type == "cuda" and activation.dtype.itemsize != 2:
        raise Failed(f"precision='fp8' needs a model in fp16 or bf16, not {activation.dtype}")


def quantized_specs(rows: Spec, *groups: int) -> tuple[Spec, Spec]:
    return rows._replace(dtype=fp8.E4M3), rows._replace(
        shape=(*rows.shape[:-1], *groups), dtype=torch.float32
    )


def _quantized_weight(layer: Node, *units: Node) -> list[Node]:
    weight, _ = weight_and_bias(layer)
    return emit_outputs(layer, quantized_specs(spec(weight)), quantize_rows, weight, *units)


def _operands(norm: Node, projection: Node) -> list[Any]:
    normed = emit_outputs(norm, quantized_specs(spec(norm)), fp8_layer_norm, *arguments(norm))
    return [*normed, *_quantized_weight(projection), weight_and_bias(projection)[1], spec(norm).dtype]


def _lower_output_layer(layer: Node, values: Node, scales: Node, *units: Node) -> None:
    """`units`, if given, are those of the values' channels."""
    rows, rank = shape(layer)[:-1], len(shape(values)) - 1
    x = [reshaped(layer, part, (*rows, *shape(part)[rank:])) for part in (values, scales)]
    operands = *x, *_quantized_weight(layer, *units), arguments(layer)[2]  # the last is a stream or a bias
    if is_call(layer, linear_into):
        replace(layer, emit(layer, fp8_linear_into, *operands))
    else:
        replace(layer, emit(layer, fp8_linear, *operands, spec(layer).dtype))


def _feed_forward(norm: Node, geglu: Node) -> int:
    if not (layer := next_layer(geglu)):
        return 0
    specs = quantized_specs(spec(geglu), cdiv(shape(geglu)[-1], GROUP))
    _lower_output_layer(layer, *emit_outputs(geglu, specs, fp8_linear_geglu, *_operands(norm, geglu)))
    return 2


def _self_attention(norm: Node, projection: Node, attention: Node) -> int:
    layer = next_layer(attention)
    assert layer
    values, units = emit_attention(norm, projection, attention, _operands(norm, projection)[:4])
    _, rows = quantized_specs(spec(attention))
    ones = emit(attention, aten.ones.default, list(rows.shape), dtype=rows.dtype, device=rows.device)
    ones.meta["spec"] = rows
    _lower_output_layer(layer, values, ones, units)
    return 2


def _cross_attention(norm: Node, attention: Node) -> int:
    _, _, k, v, *options = arguments(attention)
    q, layer = emit(attention, fp8_linear, *_operands(norm, attention)), next_layer(attention)
    if not layer or stage(v) is Stage.STEP:
        replace(attention, emit(attention, cross_attention, q, k, v, *options))
        return 1
    # Attention averages the rows of v, so a scale that fits those fits its result.
    values_spec, scales_spec = quantized_specs(spec(attention))
    v, scales = emit_outputs(attention, (spec(v), scales_spec), in_e4m3_range, v, shape(attention)[1])
    values = emit(attention, fp8_cross_attention, q, k, v, *options)
    values.meta["spec"] = values_spec
    _lower_output_layer(layer, values, scales)
    return 2
