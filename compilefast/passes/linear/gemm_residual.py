"""stream + linear(x, W, b) = (stream += x @ W.T) + b.

cuBLAS adds a bias or a residual, not both. So a transformer's stream goes without its biases: their
running sum, a derived weight, is added by each LayerNorm that reads the stream, and by the linear
layer that ends it.
"""

from collections.abc import Container

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    Stage,
    arguments,
    aten,
    calls_to,
    emit,
    emit_view,
    is_call,
    is_plain_linear,
    is_static,
    replace,
    reshaped,
    same_dtype,
    shape,
    stage,
)
from compilefast.ops.library import linear_into, running_sums
from compilefast.passes.linear.matchers import addends


def fuse_gemm_residual(graph: Graph) -> int:
    # Each stream's latest value, which is `unbiased + carried`, with all that it has carried so far.
    streams: dict[Node, list[Node]] = {}
    matches = 0
    for node in calls_to(graph, aten.add.Tensor):
        for product, stream in addends(node):
            if (
                _has_bias_to_carry(product)
                and shape(product) == shape(stream)
                and _can_overwrite(stream, node, streams)
            ):
                result = _accumulate(node, product, stream, streams)
                streams[result] = [*streams.pop(stream, ()), arguments(result)[1]]
                matches += 1
                break
    for stream, carried in streams.items():
        _sum_at_once(carried)
        _fold_into_last_linear(stream)
    return matches


def _has_bias_to_carry(node: Node) -> bool:
    if len(node.users) != 1 or not is_plain_linear(node):
        return False
    _, weight, bias = arguments(node)
    return bias is not None and is_static(weight, bias)


def _can_overwrite(stream: Node, total: Node, streams: Container[Node]) -> bool:
    """Whether `stream` is this step's own memory, which only earlier LayerNorms have read."""
    others = [user for user in stream.users if user is not total]
    if not others or not all(is_call(user, aten.layer_norm.default) and user < total for user in others):
        return False
    owner = stream
    while is_call(owner, aten.reshape.default) and len(arguments(owner)[0].users) == 1:
        owner = arguments(owner)[0]
    return stage(stream) is Stage.STEP and (stream in streams or is_call(owner, aten.linear.default))


def _accumulate(total: Node, product: Node, stream: Node, streams: Container[Node]) -> Node:
    x, weight, carried = arguments(product)
    if stream in streams:
        stream, earlier, _ = arguments(stream)
        carried = emit(total, aten.add.Tensor, earlier, carried, shape=shape(carried))
    result = emit(total, aten.add.Tensor, emit(total, linear_into, x, weight, stream), carried)
    replace(total, result)
    return result


def _sum_at_once(carried: list[Node]) -> None:
    """A deep stack's sums would be dozens of launches, each waiting for the one before."""
    first, *sums = carried
    if len(sums) > 2 and same_dtype(*carried):
        biases = first, *(arguments(each)[1] for each in sums)
        table = emit(sums[0], running_sums, *biases, shape=(len(biases), *shape(first)))
        for row, each in enumerate(sums, 1):
            replace(each, emit_view(each, aten.select.int, table, 0, row, shape=shape(first)))


def _fold_into_last_linear(stream: Node) -> None:
    """linear(x + c, W, b) = linear(x, W, linear(c, W, b))."""
    source = stream
    while len(source.users) == 1 and is_call(reader := next(iter(source.users)), aten.reshape.default):
        source = reader
    if len(source.users) != 1 or not is_plain_linear(reader):
        return
    x, weight, bias = arguments(reader)
    unbiased, carried, _ = arguments(stream)
    if x is source and is_static(weight, bias) and shape(x)[-1:] == shape(carried):
        bias = emit(reader, aten.linear.default, carried, weight, bias, shape=shape(weight)[:1])
        replace(reader, emit(reader, aten.linear.default, reshaped(reader, unbiased, shape(x)), weight, bias))
