"""linear(layer_norm(x), W, b) = linear(x, W') / deviation(x) + b', so that the LayerNorm needs no kernel."""

import torch
from torch.fx import Graph, Node

from compilefast.graph.nodes import Spec, arguments, calls_to, emit, is_call, is_static, replace, shape, spec
from compilefast.ops import dispatch, matmul
from compilefast.ops.cross_attention import cross_attention, projected_cross_attention
from compilefast.ops.fold_norm import fold_norm
from compilefast.ops.layer_norm import layer_norm
from compilefast.ops.linear_geglu import linear_geglu
from compilefast.ops.normed_linear import normed_linear, normed_linear_geglu
from compilefast.passes.linears import emit_outputs, projection_of, weight_and_bias

MAX_WIDTH = 640  # Wider rows take the GEMM longer to measure than they take a LayerNorm kernel.


def fold_layer_norm(graph: Graph) -> int:
    matches = 0
    for norm in calls_to(graph, layer_norm):
        _, gain, offset, _, *pre_bias = arguments(norm)
        if _pays(spec(norm)) and is_static(gain, offset, *pre_bias) and (projection := projection_of(norm)):
            replace(projection, _fold(norm, projection))
            matches += 1
    return matches


def _pays(x: Spec) -> bool:
    if x.shape[-1] > MAX_WIDTH:
        return False
    if x.device.type != "cuda":
        return True
    return x.dtype.itemsize == 2 and matmul.is_available(x.device) and not dispatch.why_no_kernels(x.device)


def _fold(norm: Node, projection: Node) -> Node:
    x, gain, offset, eps, pre_bias = [*arguments(norm), None][:5]
    weight, bias = weight_and_bias(projection)
    vector = spec(weight)._replace(shape=shape(weight)[:1])
    specs = spec(weight), vector._replace(dtype=torch.float32), vector
    operands = x, pre_bias, eps, *emit_outputs(norm, specs, fold_norm, weight, bias, gain, offset, pre_bias)
    # In the norm's place, since `linear_into` may overwrite x any time after that.
    if is_call(projection, linear_geglu):
        return emit(norm, normed_linear_geglu, *operands, False, shape=shape(projection))
    product = emit(norm, normed_linear, *operands, shape=shape(projection))
    if is_call(projection, projected_cross_attention):
        return emit(projection, cross_attention, product, *arguments(projection)[2:])
    return product
