"""LayerNorm, the packed projection, self-attention and its last layer, with e4m3 all the way between them.

The units of q, k and v come from the weights, so the projection can round to them as it writes. Those of v
pass through attention, and go into the last layer's weight.
"""

import torch
from torch.fx import Node

from compilefast.graph.nodes import (
    Spec,
    arguments,
    aten,
    emit,
    emit_outputs,
    emit_view,
    is_call,
    is_plain_linear,
    is_static,
    shape,
    spec,
)
from compilefast.ops import dispatch, fp8
from compilefast.ops.attention.self_attention import guided_self_attention, self_attention
from compilefast.ops.fp8.attention import HEAD_SIZE, fp8_self_attention
from compilefast.ops.fp8.attention_units import attention_units
from compilefast.ops.fp8.fp8_linear import fp8_linear_to_e4m3
from compilefast.passes.attention.matchers import as_slice
from compilefast.passes.fp8.matchers import next_layer, suits_hopper


def attention_after(norm: Node, projection: Node) -> Node | None:
    """The self-attention whose q, k and v are all of `projection`, if it can run in e4m3."""
    readers = {reader for part in projection.users for reader in part.users}
    if len(readers) != 1 or not is_plain_linear(projection) or arguments(projection)[2] is not None:
        return None
    (attention,) = readers
    if not is_call(attention, self_attention, guided_self_attention) or not next_layer(attention):
        return None
    *parts, heads, scale = arguments(attention)
    width, (gain, offset) = heads * HEAD_SIZE, arguments(norm)[1:3]
    thirds = [(projection, 2, start, start + width) for start in range(0, 3 * width, width)]
    is_packed = shape(projection)[2:] == (3 * width,) and [as_slice(part) for part in parts] == thirds
    has_bound = gain and offset and is_static(gain, offset) and scale > 0
    is_off = dispatch.card(spec(norm).device).is_nvidia and dispatch.kernels_off(spec(norm).device)
    return attention if is_packed and has_bound and suits_hopper(norm) and not is_off else None


def emit_attention(norm: Node, projection: Node, attention: Node, operands: list[Node]) -> tuple[Node, Node]:
    """Returns its result and that result's units. `operands` are the projection's, each with its scales."""
    *others, weight_scales = operands
    *_, heads, scale = arguments(attention)
    width, device = shape(attention)[-1], spec(attention).device
    specs = tuple(Spec((size,), torch.float32, device) for size in (3 * width, heads, width))
    parameters = arguments(projection)[1], weight_scales, *arguments(norm)[1:3]
    weight_scales, scales, units = emit_outputs(projection, specs, attention_units, *parameters, scale)
    packed = emit(projection, fp8_linear_to_e4m3, *others, weight_scales)
    packed.meta["spec"] = spec(projection)._replace(dtype=fp8.E4M3)
    parts = [
        emit_view(attention, aten.slice.Tensor, packed, -1, start, start + width, shape=shape(attention))
        for start in range(0, 3 * width, width)
    ]
    values = emit(attention, fp8_self_attention, *parts, scales, attention.target is guided_self_attention)
    values.meta["spec"] = spec(parts[0])
    return values, units
