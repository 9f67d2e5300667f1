"""gelu(linear(x, W, b), approximate="tanh") = linear_gelu(x, W, b).

cuBLASLt's epilogue has only the tanh form, so exact GELU stays as it is. Where a model spells the tanh form
out, as T5 does, it first becomes one op.
"""

import math
from typing import Any

from torch.fx import Graph, Node

from compilefast.graph.nodes import arguments, aten, calls_to, emit, is_call, is_only_use, replace, spec
from compilefast.ops.library import linear_gelu, linear_gelu_into, linear_into
from compilefast.passes.linear.matchers import has_gelu_epilogue, is_tanh_gelu

_X = object()
# 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))), as (op, *arguments). A number is an op's second.
_CUBIC = (aten.add.Tensor, _X, (aten.mul.Tensor, (aten.pow.Tensor_Scalar, _X, 3), 0.044715), 1)
_TANH = (aten.tanh.default, (aten.mul.Tensor, _CUBIC, math.sqrt(2 / math.pi)))
_SPELT_OUT = (aten.mul.Tensor, (aten.mul.Tensor, _X, 0.5), (aten.add.Tensor, _TANH, 1, 1))


def fuse_gelu_gemm(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, aten.mul.Tensor):
        half: Any = node.args[0]
        if is_call(half, aten.mul.Tensor) and _spells_out_gelu(node, x := half.args[0]):
            replace(node, emit(node, aten.gelu.default, x, approximate="tanh"))
            matches += 1
    for node in calls_to(graph, aten.gelu.default):
        product = arguments(node)[0]
        if has_gelu_epilogue(product):
            replace(node, emit(node, linear_gelu, *arguments(product)))
            matches += 1
        elif is_only_use(product, linear_into) and is_tanh_gelu(node):
            replace(node, emit(node, linear_gelu_into, *arguments(product)))
            matches += 1
    return matches


def _spells_out_gelu(node: Node, x: Node) -> bool:
    def fits(value: Any, pattern: Any) -> bool:
        if not isinstance(pattern, tuple):
            return value is x if pattern is _X else value == pattern
        op, *operands = pattern
        is_op = is_call(value, op) and (value is node or len(value.users) == 1)
        return is_op and all(map(fits, arguments(value), operands))

    return fits(node, _SPELT_OUT) and spec(x) == spec(node)
