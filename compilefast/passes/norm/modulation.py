"""Gates, scales and shifts, read as the operands that `ops/norm/modulated_norm.py` takes.

PixArt and Wan add a learnt table to the time embedding, and cut the sum into six. The kernel can add the two
itself, so the cuts are made in each of them, where they are only views.
"""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    emit_view,
    is_call,
    is_static,
    reshaped,
    shape,
    spec,
    stage,
)
from compilefast.ops import dispatch
from compilefast.ops.norm.modulated_norm_kernel import MAX_WIDTH, spreads_over
from compilefast.passes.views import Piece, as_piece, before_widening, is_float

_RESHAPES = (aten.reshape.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default)


class Offset(NamedTuple):
    node: Node
    number: float


def is_fusable(x: Node) -> bool:
    """On a GPU that runs no kernels, the references' passes in fp32 would be slower than the model's own."""
    sizes, _, device = spec(x)
    if len(sizes) < 2 or 0 in sizes or sizes[-1] > MAX_WIDTH:
        return False
    return device.type != "cuda" or not dispatch.why_no_kernels(device)


def modulates(operand: Any, x: Node) -> bool:
    """Whether it has a row of `x`'s channels for all, for each image, or for each token of a sequence."""
    if not is_float(operand) or not spreads_over(shape(operand), shape(x)):
        return False
    return len(shape(x)) <= 3 or not is_per_token(operand, x)


def is_per_token(operand: Node, x: Node) -> bool:
    return math.prod(shape(operand)[1 - len(shape(x)) : -1]) > 1


def without_offset(node: Node) -> Offset:
    """`1 + scale` as its two terms. The add may come before the views that make it broadcast."""
    total = node = before_widening(node)
    while _only_moves_ones(total):
        total = before_widening(total.all_input_nodes[0])
    if is_call(total, aten.add.Tensor) and stage(total) is stage(node):
        term, number, alpha = arguments(total)
        if isinstance(number, int | float) and alpha == 1 and is_float(term):
            return Offset(reshaped(node, before_widening(term), shape(node)), float(number))
    return Offset(node, 0.0)


def with_table(node: Node) -> tuple[Node, Node | None]:
    """An operand, and a vector of weights, whose sum is `node`."""
    total = node = before_widening(node)
    views = []
    while found := _as_view(total):
        views.append((total, found))
        total = before_widening(found.whole)
    if not is_call(total, aten.add.Tensor) or is_static(total):
        return node, None
    *terms, alpha = arguments(total)
    if alpha != 1 or not all(map(is_float, terms)) or not is_static(min(terms, key=stage)):
        return node, None
    terms = [before_widening(term) for term in sorted(terms, key=stage)]
    for view, piece in reversed(views):
        terms = [_same_view(term, view, piece) for term in terms]
    table, operand = terms
    channels = shape(node)[-1:]
    if shape(table)[-1:] == shape(operand)[-1:] == channels == (math.prod(shape(table)),):
        return operand, reshaped(node, table, channels)
    return node, None


def _only_moves_ones(node: Node) -> bool:
    """Whether it adds or drops dimensions of size 1, and does nothing else."""
    return is_call(node, *_RESHAPES) and _beyond_ones(shape(node)) == _beyond_ones(shape(arguments(node)[0]))


def _beyond_ones(sizes: tuple[int, ...]) -> list[int]:
    return [size for size in sizes if size != 1]


def _as_view(node: Node) -> Piece | None:
    """The range that `node` takes of its source, before it adds or drops dimensions of size 1."""
    if _only_moves_ones(node) and shape(source := arguments(node)[0]):
        return Piece(source, 0, 0, shape(source)[0])
    return as_piece(node)


def _same_view(term: Node, view: Node, piece: Piece) -> Node:
    """What `view` would be of one term of a sum. Where the term was broadcast, it still is."""
    whole, dim, start, stop = piece
    sizes, cut = list(shape(term)), list(shape(whole))
    cut[dim] = stop - start
    from_end = dim - len(cut)
    if len(sizes) >= -from_end and sizes[from_end] not in (1, cut[dim]):
        sizes[from_end] = cut[dim]
        term = emit_view(view, aten.slice.Tensor, term, from_end, start, stop, shape=sizes)
    padded = [1] * (len(cut) - len(sizes)) + sizes
    kept = (own for own, size in zip(padded, cut, strict=True) if size != 1)
    return reshaped(view, term, [1 if size == 1 else next(kept) for size in shape(view)])
