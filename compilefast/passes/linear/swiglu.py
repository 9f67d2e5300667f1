"""value * activation(gate) = gated(value, gate, activation), for SiLU and both forms of GELU.

The two are the outputs of two linear layers, or parts of one's. Those have dense rows, which the kernel
reads where they lie. Two layers of one input that nothing else reads become `linear_gated`, which writes
neither output.
"""

import operator

import torch
from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    is_call,
    is_only_use,
    is_plain_linear,
    is_static,
    replace,
    shape,
    spec,
    stage,
)
from compilefast.ops.library import linear_into
from compilefast.ops.linear.geglu import gated
from compilefast.ops.linear.linear_geglu import linear_gated
from compilefast.passes.linear.matchers import is_tanh_gelu

_PARTS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)


def fuse_swiglu(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, aten.mul.Tensor):
        for value, activated in (arguments(node), reversed(arguments(node))):
            gate, activation = _as_activation(activated) or (None, None)
            # A gate of an earlier stage is activated once, and not at every step.
            if (
                gate
                and stage(gate) is stage(node)
                and _is_projection(gate, node)
                and _is_projection(value, node)
            ):
                replace(node, emit(node, gated, value, gate, activation))
                matches += 1
                break
    join_gated_layers(graph)
    return matches


def join_gated_layers(graph: Graph) -> None:
    for node in calls_to(graph, gated):
        *layers, activation = arguments(node)
        if not all(is_plain_linear(layer) and len(layer.users) == 1 for layer in layers):
            continue
        (x, other), weights, biases = zip(*map(arguments, layers), strict=True)
        is_biased = all(biases) and is_static(*biases)
        if x is other and stage(x) is stage(node) and (is_biased or not any(biases)):
            sizes = (2 * shape(node)[-1],)
            bias = emit(node, aten.cat.default, list(biases), shape=sizes) if is_biased else None
            replace(node, emit(node, linear_gated, x, *weights, bias, activation))


def separate_gated_layers(graph: Graph) -> None:
    """Undoes `join_gated_layers`, for a pass that has its own use for the layers."""
    for node in calls_to(graph, linear_gated):
        x, *weights, bias, activation = arguments(node)
        biases = arguments(bias)[0] if bias else (None, None)
        layers = [emit(node, aten.linear.default, x, *each) for each in zip(weights, biases, strict=True)]
        replace(node, emit(node, gated, *layers, activation))


def _as_activation(node: Node) -> tuple[Node, str] | None:
    """Its input and its name. Casts to fp32 and back around it change nothing: it computes in fp32 anyway."""
    is_cast = is_only_use(node, aten.to.dtype) and spec(node).dtype.itemsize == 2
    call = arguments(node)[0] if is_cast else node
    if not is_only_use(call, aten.silu.default, aten.gelu.default):
        return None
    gate = arguments(call)[0]
    if is_cast and is_only_use(gate, aten.to.dtype) and spec(gate).dtype is torch.float32:
        gate = arguments(gate)[0]
    name = "silu" if is_call(call, aten.silu.default) else "gelu_tanh" if is_tanh_gelu(call) else "gelu"
    return (gate, name) if spec(gate) == spec(node) else None


def _is_projection(node: Node, product: Node) -> bool:
    """Whether `node` is like `product`, and is some or all of the channels of a linear layer's output."""
    whole = node
    while is_call(whole, operator.getitem, aten.slice.Tensor, *_PARTS):
        whole = arguments(whole)[0]
    is_linear = is_call(whole, aten.linear.default, linear_into)
    return is_linear and spec(node) == spec(product) and shape(whole)[:-1] == shape(node)[:-1]
