"""RoPE in each of its spellings, read backwards from its result."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch.fx import Node

from compilefast.graph.mutation import as_assignment
from compilefast.graph.nodes import arguments, aten, is_call, same_dtype, shape, spec
from compilefast.ops.attention.norm_rope import Rotation
from compilefast.passes.attention.matchers import RESHAPES, as_slice
from compilefast.passes.views import as_piece, before_widening, cast_source, is_float


class Angles(NamedTuple):
    """The tables as the model has them. Where one tensor holds all, it is both `cos` and `sin`."""

    rotation: Rotation
    entries: Literal["channels", "pairs", "complex numbers", "matrices"]
    cos: Node
    sin: Node
    turned: int  # channels


class Half(NamedTuple):
    """The first or the second channel of each pair in `x`."""

    x: Node
    rotation: Rotation
    is_second: bool


def as_rope(node: Node) -> tuple[Node, Angles] | None:
    """What is turned, and by what, if `node` is RoPE on all of its last dimension or on the start of it."""
    if found := _as_whole_rope(node):
        return found
    parts = _two_parts(node, aten.cat.default)
    found = parts and _as_whole_rope(cast_source(parts[0]) or parts[0])
    if not parts or not found:
        return None
    start, rest, last = as_slice(found[0]), as_slice(parts[1]), len(shape(node)) - 1
    if not start or not rest or shape(start.whole) != shape(node) or not same_dtype(*parts):
        return None
    is_split = start[1:] == (last, 0, rest.start) and rest[:2] == (start.whole, last)
    return (start.whole, found[1]) if is_split else None


def _as_whole_rope(node: Node) -> tuple[Node, Angles] | None:
    for spelling in (_as_sum, _as_woven_halves, _as_complex_product, _as_matrix_product):
        for x, angles in spelling(node):
            if shape(x) == shape(node) and spec(angles.cos) == spec(angles.sin):
                return x, angles
    return None


def _as_sum(node: Node) -> Iterator[tuple[Node, Angles]]:
    """x * cos + weave(-second, first) * sin."""
    for straight, crossed in _both_orders(node, aten.add.Tensor):
        for partners, sin in _both_orders(crossed, aten.mul.Tensor):
            woven = _as_weave(before_widening(partners))
            if not woven or not is_call(woven[1], aten.neg.default):
                continue
            rotation, negated, first = woven
            for x, cos in _both_orders(straight, aten.mul.Tensor):
                x = before_widening(x)
                halves = _as_half(first), _as_half(arguments(negated)[0])
                if halves == ((x, rotation, False), (x, rotation, True)) and _is_table(cos, shape(x)[-1]):
                    yield x, Angles(rotation, "channels", cos, sin, shape(x)[-1])


def _as_woven_halves(node: Node) -> Iterator[tuple[Node, Angles]]:
    """weave(first * cos - second * sin, first * sin + second * cos)."""
    if not (woven := _as_weave(node)):
        return
    difference, total = (cast_source(part) or part for part in woven[1:])
    if not (terms := _both_orders(difference, aten.sub.Tensor)):
        return
    left, right = map(_as_scaled_half, terms[0])
    if not left or not right:
        return
    (first, cos), (second, sin) = left, right
    x, rotation = first.x, woven[0]
    sums = [tuple(map(_as_scaled_half, pair)) for pair in _both_orders(total, aten.add.Tensor)]
    if (first, second) == ((x, rotation, False), (x, rotation, True)) and (
        (first, sin),
        (second, cos),
    ) in sums:
        yield x, Angles("complex" if rotation == "neighbours" else rotation, "pairs", cos, sin, shape(x)[-1])


def _as_complex_product(node: Node) -> Iterator[tuple[Node, Angles]]:
    """view_as_real(view_as_complex(x) * table)."""
    reals = _before_regrouping(node, -1, 2)
    product = arguments(reals)[0] if reals and is_call(reals, aten.view_as_real.default) else None
    for numbers, table in _both_orders(product, aten.mul.Tensor):
        is_view = is_call(numbers, aten.view_as_complex.default)
        x = _regrouped(arguments(numbers)[0], -1, 2) if is_view else None
        if x and spec(table).dtype.is_complex and shape(table)[-1:] == shape(numbers)[-1:]:
            yield x, Angles("complex", "complex numbers", table, table, shape(x)[-1])


def _as_matrix_product(node: Node) -> Iterator[tuple[Node, Angles]]:
    """A 2x2 matrix for each pair, times that pair."""
    for matrices, pairs in _summed_factors(_before_regrouping(node, -1, 2)):
        x = _regrouped(pairs, -1, 1, 2)
        if x and is_float(matrices) and shape(matrices)[-3:] == (shape(x)[-1] // 2, 2, 2):
            yield x, Angles("neighbours", "matrices", matrices, matrices, shape(x)[-1])


def _summed_factors(node: Any) -> Iterator[tuple[Node, Node]]:
    """a and b in both orders, if `node` is (a * b).sum(-1), or that sum written out for two terms."""
    if is_call(node, aten.sum.dim_IntList):
        product, dims, keeps_dim, dtype = arguments(node)
        if dims in ([-1], [len(shape(node))]) and not keeps_dim and dtype is None:
            yield from _both_orders(product, aten.mul.Tensor)
    for left, right in _both_orders(node, aten.add.Tensor):
        seconds = [tuple(map(_as_selection, factors)) for factors in _both_orders(right, aten.mul.Tensor)]
        for factors in _both_orders(left, aten.mul.Tensor):
            a, b = map(_as_selection, factors)
            if a and b and a[1:] == b[1:] == (-1, 0) and ((a[0], -1, 1), (b[0], -1, 1)) in seconds:
                yield a[0], b[0]


def _both_orders(node: Any, target: Any) -> list[tuple[Node, Node]]:
    """The two tensors of a plain add, subtraction or product, as written and then swapped."""
    if not is_call(node, target):
        return []
    left, right, *alpha = arguments(node)
    return [(left, right), (right, left)] if isinstance(right, Node) and alpha in ([], [1]) else []


def _is_table(node: Node, width: int) -> bool:
    return is_float(node) and shape(node)[-1:] == (width,)


def _as_scaled_half(node: Node) -> tuple[Half, Node] | None:
    # A table may be every other entry of a wider one, too. The half is the larger of the two.
    for part, table in _both_orders(node, aten.mul.Tensor):
        if shape(part) == shape(node) and (half := _as_half(part)) and _is_table(table, shape(part)[-1]):
            return half, table
    return None


def _as_half(node: Node) -> Half | None:
    node = before_widening(node)
    if selection := _as_selection(node):
        pairs, dim, index = selection
        if dim == -1 and (x := _regrouped(pairs, -1, 2)):
            return Half(x, "neighbours", index == 1)
        return Half(x, "halves", index == 1) if dim == -2 and (x := _regrouped(pairs, 2, -1)) else None
    if every_other := as_every_other(node):
        return Half(before_widening(every_other[0]), "neighbours", every_other[1] == 1)
    if (piece := as_slice(node)) and piece.dim == len(shape(node)) - 1:
        size = shape(node)[-1]
        if shape(piece.whole)[-1] == 2 * size and piece.start in (0, size):
            return Half(before_widening(piece.whole), "halves", piece.start == size)
    return None


def as_every_other(node: Node) -> tuple[Node, int] | None:
    """x and i, if `node` is x[..., i::2] and has half of x."""
    if not is_call(node, aten.slice.Tensor):
        return None
    x, dim, *bounds = arguments(node)
    width = shape(x)[-1]
    taken = range(width)[slice(*bounds)]
    is_last = dim in (-1, len(shape(x)) - 1)
    return (x, taken.start) if is_last and taken.step == 2 and 2 * len(taken) == width else None


def _as_selection(node: Node) -> tuple[Node, int, int] | None:
    """The tensor, a dimension counted from the end, and the index in it."""
    piece = as_piece(node)
    if not piece or as_slice(node):
        return None
    return piece.whole, piece.dim - len(shape(piece.whole)), piece.start


def _as_weave(node: Node) -> tuple[Rotation, Node, Node] | None:
    """How `node` is put together from the first and the second channel of each pair, and those."""
    if parts := _two_parts(node, aten.cat.default):
        return ("halves", *parts) if shape(parts[0]) == shape(parts[1]) else None
    if parts := _two_parts(_before_regrouping(node, -1, 2), aten.stack.default):
        return "neighbours", *parts
    later = as_assignment(node)
    if not later or not (earlier := as_assignment(later.base)):
        return None
    values = {(each.dim, each.indices): each.value for each in (earlier, later)}
    last, width = len(shape(node)) - 1, shape(node)[-1]
    even, odd = (values.get((last, range(start, width, 2))) for start in (0, 1))
    return ("neighbours", even, odd) if even and odd else None


def _two_parts(node: Any, target: Any) -> tuple[Node, Node] | None:
    """Those that this `cat` or `stack` joins along its last dimension."""
    if not is_call(node, target):
        return None
    parts, dim = arguments(node)
    return (parts[0], parts[1]) if len(parts) == 2 and dim in (-1, len(shape(node)) - 1) else None


def _groups(grouped: Node, flat: Node, sizes: tuple[int, ...]) -> bool:
    """Whether a reshape between the two splits only the last dimension, into `sizes`. -1 is any size."""
    lead, tail = shape(grouped)[: -len(sizes)], shape(grouped)[-len(sizes) :]
    fits = len(tail) == len(sizes) and all(
        size in (-1, found) for size, found in zip(sizes, tail, strict=True)
    )
    return fits and len(shape(flat)) > 0 and lead == shape(flat)[:-1]


def _regrouped(node: Node, *sizes: int) -> Node | None:
    """The tensor whose last dimension `node` splits into `sizes`."""
    node = before_widening(node)
    is_split = is_call(node, *RESHAPES) and _groups(node, arguments(node)[0], sizes)
    return before_widening(arguments(node)[0]) if is_split else None


def _before_regrouping(node: Node, *sizes: int) -> Node | None:
    """The tensor whose last dimensions, which are `sizes`, `node` flattens."""
    return (
        arguments(node)[0] if is_call(node, *RESHAPES) and _groups(arguments(node)[0], node, sizes) else None
    )
