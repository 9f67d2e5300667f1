"""RoPE's tables in the form that `norm_rope` takes. Most are views of the model's own."""

from torch.fx import Node

from compilefast.graph.nodes import aten, emit, emit_view, permuted, reshaped, shape, spec
from compilefast.passes.attention.matchers import SWAP_HEADS_AND_TOKENS, token_slice
from compilefast.passes.attention.rotations import Angles, as_every_other
from compilefast.passes.attention.runs import Turn


class Tables:
    """It remembers what it has derived, so that all of a model's blocks share that."""

    def __init__(self) -> None:
        self._derived: dict[Angles, tuple[Node, Node]] = {}

    def emit(self, before: Node, turn: Turn, head_size: int) -> list[Node]:
        """cos and sin, each [B, L, H, R]."""
        known = self._derived.get(turn.angles)
        if not known or not all(table < before for table in known):
            known = self._derived[turn.angles] = _by_channel(before, turn.angles)
        return [_rows_of(before, table, turn, head_size) for table in known]


def _by_channel(before: Node, angles: Angles) -> tuple[Node, Node]:
    cos, sin = angles.cos, angles.sin
    if angles.entries == "channels":
        return cos, sin
    if angles.entries == "complex numbers":
        plain = emit_view(before, aten.resolve_conj.default, cos, shape=shape(cos))
        reals = emit_view(before, aten.view_as_real.default, plain, shape=(*shape(cos), 2))
        reals.meta["spec"] = spec(reals)._replace(dtype=spec(cos).dtype.to_real())
        flat = reshaped(before, reals, (*shape(cos)[:-1], angles.turned))
        return flat, flat
    if angles.entries == "matrices":
        (a, b), (c, d) = (_unbound(before, row) for row in _unbound(before, cos, -2))
        negated = emit_view(before, aten.neg.default, b, shape=shape(b))
        return _woven(before, a, d), _woven(before, negated, c)
    if angles.rotation == "halves":
        return _doubled(before, cos), _doubled(before, sin)
    evens, odds = as_every_other(cos), as_every_other(sin)
    if evens and odds and (evens[1], odds[1]) == (0, 1):
        return evens[0], odds[0]
    both = _woven(before, cos, sin)
    return both, both


def _unbound(before: Node, x: Node, dim: int = -1) -> list[Node]:
    rest = list(shape(x))
    count = rest.pop(dim)
    return [emit_view(before, aten.select.int, x, dim, index, shape=rest) for index in range(count)]


def _woven(before: Node, even: Node, odd: Node) -> Node:
    *lead, pairs = shape(even)
    stacked = emit(before, aten.stack.default, [even, odd], -1)
    stacked.meta["spec"] = spec(even)._replace(shape=(*lead, pairs, 2))
    return reshaped(before, stacked, (*lead, 2 * pairs))


def _doubled(before: Node, half: Node) -> Node:
    *lead, pairs = shape(half)
    return emit_view(before, aten.tile.default, half, [2], shape=(*lead, 2 * pairs))


def _rows_of(before: Node, table: Node, turn: Turn, head_size: int) -> Node:
    sizes = (1,) * (turn.rank - len(shape(table))) + shape(table)
    if turn.rank == 3:
        width = min(sizes[2], head_size)
        sizes = (*sizes[:2], sizes[2] // width, width)
    table = reshaped(before, table, sizes)
    table = permuted(before, table, SWAP_HEADS_AND_TOKENS) if turn.heads_first else table
    return table if shape(table)[1] == 1 else token_slice(before, table, turn.rows)
