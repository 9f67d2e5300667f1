"""What a node knows about itself, and the few ways in which passes read and edit a graph.

A graph is a `torch.fx.Graph` of pure functions. A node has a shape but no strides: every op gives
the same values for any layout, which leaves passes free to change it.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from compilefast.torch_internals import OpOverload, schema_of

aten = torch.ops.aten


class Stage(IntEnum):
    """What a value depends on, and so how often it has to be computed."""

    CONSTANT = 0
    WEIGHTS = 1
    CONDITIONING = 2
    STEP = 3


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)


def spec(node: Node) -> Spec:
    return node.meta["spec"]


def shape(node: Node) -> tuple[int, ...]:
    return node.meta["spec"].shape


def stage(node: Node) -> Stage:
    return node.meta["stage"]


def has_effects(node: Node) -> bool:
    """The exceptions to purity: a `holes.Hole`, and an exchange between ranks."""
    return getattr(type(node.target), "has_effects", False)


def latest_input_stage(node: Node) -> Stage:
    if has_effects(node):
        return Stage.STEP
    stages = [source.meta["stage"] for source in node.all_input_nodes]
    if not stages:
        return node.meta.get("stage", Stage.CONSTANT)
    return max(*stages, node.meta.get("least_stage", Stage.CONSTANT))


def is_static(*nodes: Node | None) -> bool:
    """Whether each is absent or depends on weights alone."""
    return all(node is None or stage(node) <= Stage.WEIGHTS for node in nodes)


def same_dtype(*nodes: Node | None) -> bool:
    return len({spec(node)[1:] for node in nodes if node is not None}) == 1


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def is_only_use(node: Any, *targets: Any) -> bool:
    """Whether `node` is such a call and has a single reader, so that fusing it repeats no work."""
    return is_call(node, *targets) and len(node.users) == 1


def is_plain_linear(node: Any) -> bool:
    """Whether `node` is a linear call with a matrix for its weight, and no bias or one value an output."""
    if not is_call(node, aten.linear.default):
        return False
    _, weight, bias = arguments(node)
    return len(shape(weight)) == 2 and (bias is None or shape(bias) == shape(weight)[:1])


def calls_to(graph: Graph, *targets: Any) -> Iterator[Node]:
    """The calls in order, but for those that a rewrite has removed in the meantime."""
    found = (graph.find_nodes(op="call_function", target=target, sort=False) for target in set(targets))
    for node in sorted(chain.from_iterable(found)):
        if node.users:
            yield node


def depending_on(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """`sources`, and all that they feed among `nodes`, which are in running order."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def arguments(node: Node) -> list[Any]:
    """A call's arguments by position, with an ATen op's defaults filled in."""
    target, args, kwargs = node.target, node.args, node.kwargs
    if not isinstance(target, OpOverload) or (not kwargs and len(args) == len(schema_of(target).defaults)):
        return list(args)
    return list(named_arguments(target, args, kwargs).values())


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = schema_of(op).defaults
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def op_name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]


def emit(
    before: Node, target: Callable[..., Any], *args: Any, shape: Sequence[int] | None = None, **kwargs: Any
) -> Node:
    """Insert a call. It has the dtype and device of `before`, and its shape unless one is given."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta["spec"] = spec(before) if shape is None else spec(before)._replace(shape=tuple(shape))
    node.meta["stage"] = latest_input_stage(node)
    return node


def emit_outputs(before: Node, specs: tuple[Spec, ...], target: Callable[..., Any], *args: Any) -> list[Node]:
    """Insert a call that returns a tensor for each of `specs`."""
    call = emit(before, target, *args)
    outputs = [emit(before, operator.getitem, call, index) for index in range(len(specs))]
    call.meta["spec"] = None
    for output, output_spec in zip(outputs, specs, strict=True):
        output.meta["spec"] = output_spec
    return outputs


def emit_pair(before: Node, target: Callable[..., Any], *args: Any) -> list[Node]:
    """Insert a call that returns two tensors, both like `before`."""
    return emit_outputs(before, (spec(before), spec(before)), target, *args)


def emit_view(before: Node, target: Any, source: Node, *args: Any, shape: Sequence[int]) -> Node:
    node = emit(before, target, source, *args)
    node.meta["spec"] = spec(source)._replace(shape=tuple(shape))
    return node


def reshaped(before: Node, source: Node, new_shape: Sequence[int]) -> Node:
    if is_call(source, aten.reshape.default):
        source = arguments(source)[0]
    if shape(source) == tuple(new_shape):
        return source
    return emit_view(before, aten.reshape.default, source, list(new_shape), shape=new_shape)


def permutation(node: Any) -> list[int] | None:
    """The order of dimensions, if `node` is a permute."""
    return list(node.args[1]) if is_call(node, aten.permute.default) else None


def permuted(before: Node, source: Node, order: Sequence[int]) -> Node:
    if (inner := permutation(source)) is not None:
        source, order = arguments(source)[0], [inner[dim] for dim in order]
    if list(order) == sorted(order):
        return source
    new_shape = [shape(source)[dim] for dim in order]
    return emit_view(before, aten.permute.default, source, list(order), shape=new_shape)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused(old)


def erase_unused(node: Node) -> None:
    """Erase `node` if nothing reads it, and then whatever only it read."""
    pending, erased = [node], set()
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not node.users and node not in erased and not has_effects(node):
            pending.extend(node.all_input_nodes)
            node.graph.erase_node(node)
            erased.add(node)


def erase_dead_nodes(graph: Graph) -> None:
    for node in [node for node in graph.nodes if not node.users and node.op == "call_function"]:
        erase_unused(node)
