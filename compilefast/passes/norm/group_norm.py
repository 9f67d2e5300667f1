"""silu(group_norm(x + bias + time embedding)) is one op, and so is
silu(group_norm(cat(x + bias + residual, skip))), which also returns what it normalised.
"""

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    emit_pair,
    is_call,
    is_static,
    replace,
    reshaped,
    same_dtype,
    shape,
)
from compilefast.ops.library import torch_group_norm
from compilefast.ops.norm.group_norm import group_norm, skip_group_norm
from compilefast.passes.linear.matchers import Terms, as_residual_terms, as_terms, as_two_halves


def fuse_group_norm(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, torch_group_norm):
        total, weight, bias, groups, eps = arguments(node)
        if not same_dtype(total, weight, bias):
            continue
        reader = next(iter(node.users))
        silu = len(node.users) == 1 and is_call(reader, aten.silu.default)
        result = reader if silu else node
        norm = (weight, bias, groups, eps, silu)
        terms, (skip_terms, tail) = as_terms(total), _as_skip(total)
        if len(total.users) == 1 and tail is None and _is_per_channel(terms.other, total):
            shift = terms.other and reshaped(node, terms.other, (shape(terms.other)[0], shape(total)[-1]))
            replace(result, emit(node, group_norm, terms.x, *norm, terms.bias, shift))
        elif skip_terms.x is not total and is_static(weight, bias):
            x, pre_bias, residual = skip_terms
            normed, new_total = emit_pair(total, skip_group_norm, x, *norm, pre_bias, residual, tail)
            replace(total, new_total)
            replace(result, normed)
        else:
            replace(result, emit(node, group_norm, total, *norm))
        matches += 1
    return matches


def _is_per_channel(shift: Node | None, total: Node) -> bool:
    _, *space, channels = shape(total)
    return shift is None or shape(shift)[1:] == (*[1] * len(space), channels)


def _as_skip(total: Node) -> tuple[Terms, Node | None]:
    """The sum that makes `total`, and what is concatenated to it."""
    if halves := as_two_halves(total):
        head, tail = halves
        return (as_residual_terms(head) if len(head.users) == 1 else Terms(head)), tail
    return as_residual_terms(total), None
