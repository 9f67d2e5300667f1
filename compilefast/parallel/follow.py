"""Follow one dimension through a graph, and leave each rank its share of the work.

It goes both ways. Forward, a node that reads a share becomes a share. Backward, an operand that is still
whole is computed only where it is wanted, as far back as the rules go, and is sliced there. That is how
a prompt's tokens, RoPE's tables and masks come to be cut to fit.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from compilefast.graph.holes import Hole
from compilefast.graph.nodes import (
    Spec,
    arguments,
    aten,
    depending_on,
    is_call,
    latest_input_stage,
    op_name,
    permuted,
    shape,
    spec,
)
from compilefast.parallel.exchanges import Fetch
from compilefast.parallel.rules import Cut, Local, local_call, local_shape, sizes_of
from compilefast.parallel.shares import Share, Spans, overlaps, tidy
from compilefast.parallel.wire import Team
from compilefast.passes.views import as_piece

_DEEPEST = 100  # how far back a cut goes; well beyond any model's way to its first attention
_CATS = (aten.cat.default, aten.concat.default, aten.concatenate.default)
_LAYERS = frozenset(("linear", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention", "layer"))

# For an op that mixes the dimension. It returns whether it has dealt with the node.
Mixer = Callable[["Follower", Node], bool]


class CannotSplit(Exception):
    """The graph is as it was."""


class Follower:
    """New nodes go beside the old ones, which are dropped only when all has gone well."""

    def __init__(self, graph: Graph, sample: Node, team: Team, what: str) -> None:
        self.team = team
        self.shares: dict[Node, Share] = {}
        self.replaced_layers: set[Node] = set()
        self._graph, self._what = graph, what
        self._nodes = list(graph.nodes)
        self._from_sample = depending_on([sample], self._nodes)
        self._made: dict[tuple[Node, Share], Node] = {}
        self._gathered: dict[Node, dict[Node, Node]] = {}  # for a node that stays whole, its new operands
        self._nodes[-1].meta["spec"] = None
        self._before_layers: set[Node] = set()
        for node in reversed(self._nodes):
            if op_name(node) in _LAYERS or not self._before_layers.isdisjoint(node.users):
                self._before_layers.add(node)

    def run(self, mixers: Mapping[Any, Mixer]) -> None:
        try:
            for node in self._nodes:
                if node in self._from_sample and node.op != "placeholder":
                    self._visit(node, mixers.get(Hole if isinstance(node.target, Hole) else node.target))
            if not self.shares and not self._gathered:  # with fewer of them than ranks, all stays whole
                raise CannotSplit(f"it has nothing that works on {self._what}")
        except CannotSplit:
            old = set(self._nodes)
            self._erase(lambda node: node not in old)
            raise
        for node, operands in self._gathered.items():
            for operand, whole in operands.items():
                node.replace_input_with(operand, whole)
        layers = {node for node in self._graph.nodes if isinstance(node.target, Hole)} - self.replaced_layers
        self._erase(lambda node: node.op == "call_function" and not node.users and node not in layers)

    def is_from_sample(self, node: Node) -> bool:
        return node in self._from_sample

    def hold(self, node: Node, share: Share, local: Node) -> None:
        self.shares[node], self._made[node, share] = share, local

    def take(self, node: Node, share: Share, may_be_stale: bool = False, depth: int = 0) -> Node:
        """This rank's part of `node`, wherever that has to come from."""
        if (node, share) not in self._made:
            if node in self.shares:
                held = self.shares[node]
                made = self.fetch(node, self._made[node, held], held, share, may_be_stale)
            elif (depth < _DEEPEST or not spec(node)) and (call := self._call_on_whole(node, share)):
                made = self._make(node, share, call, depth + 1)
            else:
                made = sliced(node.next, node, share.dim, share.spans[self.team.rank])
            self._made[node, share] = made
        return self._made[node, share]

    def fetch(self, before: Node, x: Node, held: Share, wanted: Share, may_be_stale: bool = False) -> Node:
        """`x` is this rank's part of what is `held`."""
        if held.dim != wanted.dim:
            raise self.refusal(before)
        rank = self.team.rank
        if held.holds(wanted):
            found = overlaps(held.spans[rank], wanted.spans[rank])
            return sliced(before, x, held.dim, tidy(span for _, span in found))

        def exchanged(x: Node, dim: int) -> Node:
            fetch = Fetch.of(spec(x), held.on(dim), wanted.on(dim), self.team, may_be_stale)
            return add(before, fetch, x, like=x, sizes=local_shape(shape(x), wanted.on(dim), rank))

        return _with_channels_last(before, x, held.dim, exchanged)

    def keep_whole(self, node: Node) -> None:
        """Every rank computes all of `node`."""
        self._gathered[node] = {
            x: self.take(x, Share.everything(share.dim, shape(x)[share.dim], self.team.size))
            for x in node.all_input_nodes
            if (share := self.shares.get(x))
        }

    def natural_share(self, node: Node, dim: int) -> Share:
        """An even share of each sequence that was joined to make this one."""
        even = Share.even(dim, shape(node)[dim], self.team.size)
        share = even
        for _ in range(_DEEPEST):
            if is_call(node, *_CATS) and arguments(node)[1] % len(shape(node)) == share.dim:
                parts = [shape(part)[share.dim] for part in arguments(node)[0]]
                joined = Share.joined([Share.even(dim, size, self.team.size) for size in parts], parts)
                return joined if all(joined.sizes) else even
            call = self._call_on_whole(node, share)
            cuts = [cut for cut in call.cuts if cut.share.spans == even.spans] if call else []
            if not cuts or sizes_of(cuts[0].node)[cuts[0].share.dim] != sum(even.sizes):
                break
            node, share = cuts[0].node, cuts[0].share
        return even

    def refusal(self, node: Node) -> CannotSplit:
        return CannotSplit(f"the op {op_name(node)} is not known to keep {self._what} apart")

    def _visit(self, node: Node, mixer: Mixer | None) -> None:
        if mixer and mixer(self, node):
            return
        if not any(x in self.shares for x in node.all_input_nodes) or _became_slices(node, self.shares):
            return
        for share in self._guesses(node) if node.op != "output" else ():
            call = local_call(node, share, self.team.rank)
            if call and self._fits(call):
                return self.hold(node, share, self._make(node, share, call))
        # After the last layer there is next to no work left. Padding is done once, before the first.
        if node in self._before_layers and op_name(node) != "pad_sequence":
            raise self.refusal(node)
        self.keep_whole(node)

    def _guesses(self, node: Node) -> Iterator[Share]:
        x = next(x for x in node.all_input_nodes if x in self.shares)
        held, sizes = self.shares[x], sizes_of(node)
        if is_call(node, *_CATS) and arguments(node)[1] % len(sizes) == held.dim:
            parts = [part for part in arguments(node)[0] if len(shape(part)) == len(sizes)]
            lengths = [shape(part)[held.dim] for part in parts]
            evens = (Share.even(held.dim, length, self.team.size) for length in lengths)
            yield Share.joined(list(map(self.shares.get, parts, evens)), lengths)  # type: ignore[arg-type]
        elif is_call(node, aten.slice.Tensor) and (piece := as_piece(node)) and piece.dim == held.dim:
            yield held.within(piece.start, piece.stop)
        else:
            for dim in sorted(range(len(sizes)), key=lambda dim: dim != held.dim):
                if share := held.on(dim).scaled(sizes_of(x)[held.dim], sizes[dim]):
                    yield share

    def _fits(self, call: Local) -> bool:
        """Whether the call wants of each share the dimension that is split, and of none the whole."""
        held = [(self.shares[cut.node], cut.share) for cut in call.cuts if cut.node in self.shares]
        if any(isinstance(leaf, Node) and leaf in self.shares for leaf in call.leaves):
            return False
        return all(have.dim == want.dim for have, want in held)

    def _call_on_whole(self, node: Node, share: Share) -> Local | None:
        return None if node in self._gathered else local_call(node, share, self.team.rank)

    def _make(self, node: Node, share: Share, call: Local, depth: int = 0) -> Node:
        def operand(leaf: Any) -> Any:
            return self.take(leaf.node, leaf.share, depth=depth) if isinstance(leaf, Cut) else leaf

        args, kwargs = map_aggregate((call.args, call.kwargs), operand)
        if call.target is aten.alias.default:
            return args[0]
        sizes = local_shape(sizes_of(node), share, self.team.rank)
        return add(node, call.target, *args, like=node, sizes=sizes, kwargs=kwargs)

    def _erase(self, is_unwanted: Callable[[Node], bool]) -> None:
        for node in reversed(self._graph.nodes):
            if is_unwanted(node):
                self._graph.erase_node(node)


def add(before: Node, target: Any, *args: Any, like: Node, sizes: Any, kwargs: Any = None) -> Node:
    """Insert a call. It has the dtype and device of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, dict(kwargs or {}))
    node.meta["spec"] = spec(like) and Spec(tuple(sizes), *spec(like)[1:])
    node.meta["stage"] = latest_input_stage(node)
    return node


def sliced(before: Node, x: Node, dim: int, spans: Spans) -> Node:
    def joined(x: Node, dim: int) -> Node:
        def sizes(length: int) -> list[int]:
            return [*shape(x)[:dim], length, *shape(x)[dim + 1 :]]

        parts = [
            add(before, aten.slice.Tensor, x, dim, start, stop, like=x, sizes=sizes(stop - start))
            for start, stop in spans or [(0, 0)]
        ]
        if len(parts) == 1:
            return parts[0]
        return add(before, aten.cat.default, parts, dim, like=x, sizes=sizes(sum(b - a for a, b in spans)))

    return x if spans == ((0, shape(x)[dim]),) else _with_channels_last(before, x, dim, joined)


def _with_channels_last(before: Node, x: Node, dim: int, make: Callable[[Node, int], Node]) -> Node:
    """The passes keep maps that way. They cancel these permutes, but would not move a slice."""
    if len(shape(x)) != 4 or dim != 2:
        return make(x, dim)
    return permuted(before, make(permuted(before, x, [0, 2, 3, 1]), 1), [0, 3, 1, 2])


def _became_slices(node: Node, shares: Mapping[Node, Share]) -> bool:
    """The results of a split along the dimension that is followed each have a share of their own."""
    pieces = [as_piece(user) for user in node.users if user.target is operator.getitem]
    if not pieces or is_call(node, aten.unbind.int):
        return False
    if not all(piece and piece.dim == shares[piece.whole].dim for piece in pieces):
        return False
    for user, piece in zip(list(node.users), pieces, strict=True):
        assert piece
        user.target, user.args = aten.slice.Tensor, tuple(piece)
    return True
