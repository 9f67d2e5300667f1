"""An operand of attention as runs of tokens: where each comes from, and the norm and RoPE on its way."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from compilefast.graph.mutation import as_assignment
from compilefast.graph.nodes import arguments, aten, calls_to, is_call, permutation, shape, spec
from compilefast.passes.attention.matchers import RESHAPES, SWAP_HEADS_AND_TOKENS, as_slice
from compilefast.passes.attention.rotations import Angles, as_rope
from compilefast.passes.norm.matchers import NORM_ANCHORS, FoundNorm, as_norm
from compilefast.passes.views import cast_source

MAX_RUNS = 2
_MAX_DEPTH = 32  # Well beyond any model's. A join doubles the depth, so the work for an operand is bounded.


class Place(NamedTuple):
    """A tensor [B, L, H*D], [B, L, H, D] or, with heads first, [B, H, L, D]."""

    node: Node
    heads_first: bool

    @property
    def token_dim(self) -> int:
        return 2 if self.heads_first else 1

    @property
    def tokens(self) -> int:
        return shape(self.node)[self.token_dim]


class Turn(NamedTuple):
    angles: Angles
    rank: int  # These two are of what was turned, against which the tables broadcast.
    heads_first: bool
    rows: range


class Run(NamedTuple):
    source: Place
    tokens: range
    norm: FoundNorm | None = None
    turn: Turn | None = None

    @property
    def is_bare(self) -> bool:
        return not self.norm and not self.turn

    @property
    def inputs(self) -> list[Node]:
        parameters = (self.norm.weight, self.norm.bias) if self.norm else ()
        tables = (self.turn.angles.cos, self.turn.angles.sin) if self.turn else ()
        return [node for node in (self.source.node, *parameters, *tables) if node]

    @property
    def norm_variant(self) -> tuple[Any, ...] | None:
        """All that norms must have in common to share a kernel."""
        if not (norm := self.norm):
            return None
        dtypes = (parameter and spec(parameter).dtype for parameter in (norm.weight, norm.bias))
        return norm.centred, len(shape(norm.x)), norm.eps, *dtypes


def norm_anchors(graph: Graph) -> dict[Node, Node]:
    """For each norm's result, the call from which `as_norm` finds it."""
    norms = {anchor: as_norm(anchor) for anchor in calls_to(graph, *NORM_ANCHORS)}
    return {_before_casts(norm.result): anchor for anchor, norm in norms.items() if norm}


def _before_casts(node: Node) -> Node:
    while source := cast_source(node):
        node = source
    return node


@dataclass(frozen=True)
class RunReader:
    heads: int
    head_size: int
    dtype: torch.dtype
    anchors: dict[Node, Node]

    def read(self, place: Place, depth: int = 0) -> list[Run]:
        """Their sources have `dtype`. Where there are no such, or it is rounded further on the way, none."""
        dtype = spec(place.node).dtype
        if dtype not in (self.dtype, torch.float32, torch.float64) or depth > _MAX_DEPTH:
            return []
        for step in (self._normalized, self._viewed, self._turned, self._joined):
            if runs := step(place, depth + 1):
                return runs
        return [Run(place, range(place.tokens))] if dtype == self.dtype else []

    def _viewed(self, place: Place, depth: int) -> list[Run]:
        node = place.node
        if source := cast_source(node):
            return self.read(place._replace(node=source), depth)
        if permutation(node) == SWAP_HEADS_AND_TOKENS:
            return self.read(Place(arguments(node)[0], not place.heads_first), depth)
        if is_call(node, *RESHAPES) and not place.heads_first:
            source, rows = arguments(node)[0], shape(node)[:2]
            forms = (*rows, self.heads * self.head_size), (*rows, self.heads, self.head_size)
            return self.read(Place(source, False), depth) if shape(source) in forms else []
        if (piece := as_slice(node)) and piece.dim == place.token_dim:
            return _cut(self.read(place._replace(node=piece.whole), depth), piece.start, piece.stop)
        return []

    def _normalized(self, place: Place, depth: int) -> list[Run]:
        anchor = self.anchors.get(place.node)
        norm = anchor and as_norm(anchor)
        if not norm or _before_casts(norm.result) is not place.node or shape(norm.x) != shape(place.node):
            return []
        if len({spec(parameter).dtype for parameter in (norm.weight, norm.bias) if parameter}) > 1:
            return []
        runs = self._read_without(place._replace(node=norm.x), depth, "norm", "turn")
        return [run._replace(norm=norm) for run in runs]

    def _turned(self, place: Place, depth: int) -> list[Run]:
        if not (found := as_rope(place.node)):
            return []
        x, angles = found
        rank = len(shape(x))
        is_alike_in_each = angles.rotation != "halves" and angles.turned == shape(x)[-1]
        if rank == 3 and self.heads > 1 and not (is_alike_in_each and self.head_size % 2 == 0):
            return []  # All heads are turned as one, and its pairs are not those of each.
        runs, start = self._read_without(place._replace(node=x), depth, "turn"), 0
        for index, run in enumerate(runs):
            rows = range(start, start + len(run.tokens))
            runs[index], start = run._replace(turn=Turn(angles, rank, place.heads_first, rows)), rows.stop
        return runs

    def _read_without(self, place: Place, depth: int, *fields: str) -> list[Run]:
        """The kernel has one norm and then one turn. What comes in another order stays in the graph."""
        runs = self.read(place, depth)
        if any(getattr(run, field) for run in runs for field in fields):
            return [Run(place, range(place.tokens))] if spec(place.node).dtype == self.dtype else []
        return runs

    def _joined(self, place: Place, depth: int) -> list[Run]:
        node, dim = place.node, place.token_dim
        if is_call(node, aten.cat.default):
            parts = [part for part in arguments(node)[0] if 0 not in shape(part)]
            if len(parts) > (MAX_RUNS if arguments(node)[1] % len(shape(node)) == dim else 1):
                return []
            found = [self.read(place._replace(node=part), depth * 2) for part in parts]
        elif (write := as_assignment(node)) and write.dim == dim and write.indices.step == 1:
            old, new = (self.read(place._replace(node=part), depth * 2) for part in (write.base, write.value))
            found = [_cut(old, 0, write.indices.start), new, _cut(old, write.indices.stop, place.tokens)]
        else:
            return []
        runs = [run for some in found for run in some]
        return runs if sum(len(run.tokens) for run in runs) == place.tokens and _can_join(runs) else []


def _can_join(runs: list[Run]) -> bool:
    turns = {(a.rotation, a.turned, spec(a.cos).dtype) for run in runs if (a := run.turn and run.turn.angles)}
    # A cache of keys, say. The kernel could read it only from a copy.
    is_transposed = len(runs) > 1 and any(run.is_bare and run.source.heads_first for run in runs)
    variants = {run.norm_variant for run in runs}
    return len(runs) <= MAX_RUNS and len(variants) == 1 and len(turns) <= 1 and not is_transposed


def _cut(runs: list[Run], start: int, stop: int) -> list[Run]:
    """The tokens from `start` to `stop`."""
    kept = []
    for run in runs:
        part = slice(max(start, 0), max(stop, 0))
        turn = run.turn and run.turn._replace(rows=run.turn.rows[part])
        kept.append(run._replace(tokens=run.tokens[part], turn=turn))
        start, stop = start - len(run.tokens), stop - len(run.tokens)
    return [run for run in kept if run.tokens]
