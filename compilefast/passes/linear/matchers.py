"""Read a sum as the terms that the fused ops take, such as x + bias + other, or a LoRA's update."""

from typing import Any, NamedTuple

from torch.fx import Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    emit_view,
    is_call,
    is_only_use,
    is_plain_linear,
    is_static,
    same_dtype,
    shape,
    spec,
    stage,
)
from compilefast.ops.library import scaled_weight


class Terms(NamedTuple):
    x: Node  # as large as the sum
    bias: Node | None = None  # one value a channel
    other: Node | None = None


class LowRank(NamedTuple):
    """scale * up(down(x)), where neither call has a bias."""

    down: Node
    up: Node
    scale: float | Node


def addends(node: Any) -> list[tuple[Node, Node]]:
    """The operands of a plain add of two tensors, in both orders; nothing for any other node."""
    if not is_call(node, aten.add.Tensor):
        return []
    left, right, alpha = arguments(node)
    if alpha != 1 or not isinstance(right, Node) or not same_dtype(left, right):
        return []
    return [(left, right), (right, left)] if spec(node).dtype.is_floating_point else []


def as_biased(node: Node) -> Terms | None:
    for x, bias in addends(node):
        if len(shape(x)) > 1 and shape(bias) == shape(x)[-1:]:
            return Terms(x, bias)
    return None


def as_terms(node: Node) -> Terms:
    """The most that one kernel can take over from the adds that end in `node`."""
    if biased := as_biased(node):
        return biased
    full = [(x, other) for x, other in addends(node) if shape(x) == shape(node)]
    for x, other in full:
        # An add of an earlier stage is done once, so pulling it in would only repeat it.
        if len(x.users) == 1 and stage(x) is stage(node) and x is not other and (biased := as_biased(x)):
            return biased._replace(other=other)
    return Terms(full[0][0], None, full[0][1]) if full else Terms(node)


def as_residual_terms(node: Node) -> Terms:
    """As `as_terms`, where `other` has to be as large as the sum."""
    terms = as_terms(node)
    return terms if terms.other is None or shape(terms.other) == shape(node) else Terms(node)


def as_two_halves(node: Node) -> tuple[Node, Node] | None:
    """The head and the tail, if `node` joins two tensors' channels."""
    if not is_call(node, aten.cat.default):
        return None
    parts, dim = arguments(node)
    joins_channels = dim in (-1, len(shape(node)) - 1)
    return (parts[0], parts[1]) if len(parts) == 2 and joins_channels and same_dtype(*parts) else None


def take_bias(node: Node) -> tuple[Node, Node | None]:
    """If all that happens to `node` is that a bias is added: that sum and the bias. Else `node` itself."""
    if len(node.users) == 1:
        (user,) = node.users
        if (biased := as_biased(user)) and biased.x is node:
            return user, biased.bias
    return node, None


def as_low_rank(update: Node, layer: Any) -> LowRank | None:
    """The parts of `update`, if they are two calls to `layer` that nothing else reads."""
    scale: float | Node = 1.0
    if is_only_use(update, aten.mul.Tensor) and _is_static_number(update.args[1]):
        update, scale = arguments(update)
    if not is_only_use(update, layer) or not is_only_use(down := arguments(update)[0], layer):
        return None
    return LowRank(down, update, scale) if arguments(down)[2] is arguments(update)[2] is None else None


def _is_static_number(value: Any) -> bool:
    return isinstance(value, int | float) or (
        isinstance(value, Node) and not shape(value) and is_static(value)
    )


def up_weight(before: Node, adapter: LowRank) -> tuple[Node, float]:
    """The adapter's second factor and its scale. A scale that is a tensor goes into the factor."""
    up = arguments(adapter.up)[1]
    if not isinstance(adapter.scale, Node):
        return up, adapter.scale
    return emit_view(before, scaled_weight, up, adapter.scale, shape=shape(up)), 1.0


def is_tanh_gelu(node: Any) -> bool:
    return is_call(node, aten.gelu.default) and arguments(node)[1] == "tanh"


def has_gelu_epilogue(node: Node) -> bool:
    """Whether `node` is a linear layer with a bias, and only GELU's tanh form reads it."""
    is_biased = is_plain_linear(node) and arguments(node)[2] is not None
    return is_biased and len(node.users) == 1 and is_tanh_gelu(next(iter(node.users)))
