"""Having the kernel that writes a layer's input quantise it too: a norm, or an activation."""

import operator

from torch.fx import Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    emit_outputs,
    erase_unused,
    is_call,
    is_only_use,
    replace,
    spec,
)
from compilefast.ops.library import linear_gelu, linear_gelu_into
from compilefast.ops.linear.geglu import gated
from compilefast.ops.norm.modulated_norm import (
    fp8_modulated_norm,
    fp8_residual_norm,
    modulated_norm,
    residual_norm,
)
from compilefast.passes.fp8.fp8_linear import quantized_specs
from compilefast.passes.linear.matchers import as_two_halves, is_tanh_gelu

_ACTIVATIONS = (aten.gelu.default, aten.silu.default, gated)


def is_norm(x: Node) -> bool:
    is_first = is_call(x, operator.getitem) and arguments(x)[1] == 0
    return is_call(x, modulated_norm) or (is_first and is_call(x.args[0], residual_norm))


def is_activation(x: Node) -> bool:
    """Or will be one, once its layer is in e4m3. It may stand beside another tensor's channels."""
    halves = as_two_halves(x)
    return is_call(halves[1] if halves else x, *_ACTIVATIONS, linear_gelu, linear_gelu_into)


def fuse_into_producer(quantizer: Node) -> None:
    """`quantizer` is a call of `quantize_activated` that has no activation yet."""
    given, _, _, *head = arguments(quantizer)
    x = given
    if not head and is_norm(x) and len(x.users) == 1:
        _quantize_in_norm(x, quantizer)
        return
    if not head and len(x.users) == 1 and (halves := as_two_halves(x)):
        *head, x = halves
    operands = _as_activation(x) if is_only_use(x, *_ACTIVATIONS) else (x, None, None)
    quantizer.args = (*operands, *head)
    erase_unused(given)


def _as_activation(node: Node) -> tuple[Node, str, Node | None]:
    if is_call(node, gated):
        factor, x, activation = arguments(node)
        return x, activation, factor
    name = "silu" if is_call(node, aten.silu.default) else "gelu_tanh" if is_tanh_gelu(node) else "gelu"
    return arguments(node)[0], name, None


def _quantize_in_norm(normed: Node, quantizer: Node) -> None:
    specs = quantized_specs(spec(normed))
    if is_call(normed, modulated_norm):
        results = emit_outputs(normed, specs, fp8_modulated_norm, *arguments(normed))
    else:
        call = normed.all_input_nodes[0]
        sums = [node for node in call.users if node is not normed]
        results = emit_outputs(normed, (*specs, spec(normed)), fp8_residual_norm, *arguments(call))
        for total in sums:
            replace(total, results[2])
    for node in list(quantizer.users):
        replace(node, results[arguments(node)[1]])
