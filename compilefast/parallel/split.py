"""From a whole model's graph to one rank's: the halves of the batch first, then tokens or rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, Node

from compilefast.errors import ParallelError
from compilefast.graph.bodies import Bodies
from compilefast.graph.holes import Hole
from compilefast.graph.nodes import depending_on, erase_dead_nodes, shape
from compilefast.parallel.attention import (
    ATTENTION,
    begin_at_attention,
    send_packed_keys,
    trade_tokens_for_heads,
)
from compilefast.parallel.degrees import Parallel
from compilefast.parallel.exchanges import Exchange
from compilefast.parallel.follow import CannotSplit, Follower, Mixer
from compilefast.parallel.layers import layer_on_share
from compilefast.parallel.moments import add_while_measuring
from compilefast.parallel.patches import Patches, window_of
from compilefast.parallel.shares import Share
from compilefast.parallel.wire import Team, Traffic
from compilefast.passes import PASS_NAMES, run_passes


@dataclass
class Split:
    """Takes the place of `run_passes` for one graph, and then has its `traffic`."""

    wanted: Parallel | str
    rank: int
    ranks: int
    is_optional: bool = False  # if it cannot be split, every rank computes all of it
    traffic: Traffic | None = None

    def __call__(self, graph: Graph, inputs: Sequence[Node], skip: Collection[str]) -> dict[str, int]:
        Bodies(graph).write_out(are_rewritten=False)  # A split has to see every op.
        try:
            if not inputs:
                raise CannotSplit("it is given no tensor")
            done = str(self._split(graph, inputs[0]))
        except CannotSplit as refusal:
            if not self.is_optional:
                raise ParallelError(f"the model cannot be split by {self.wanted}: {refusal}") from None
            done = f"not split, as {refusal}"
        middle = PASS_NAMES.index("norm_rope") + 1
        rewrites = run_passes(graph, [*skip, *PASS_NAMES[middle:]])
        trade_tokens_for_heads(graph)
        erase_dead_nodes(graph)
        rewrites |= run_passes(graph, [*skip, *PASS_NAMES[:middle]])
        send_packed_keys(graph)
        add_while_measuring(graph)
        erase_dead_nodes(graph)
        exchanges = [node.target for node in graph.nodes if isinstance(node.target, Exchange)]
        self.traffic = Traffic(done, [exchange.transfer for exchange in exchanges])
        return rewrites

    def _split(self, graph: Graph, sample: Node) -> Parallel:
        if isinstance(degrees := self.wanted, Parallel):
            if degrees.guidance == 2:
                self._split_batch(graph, sample)
        else:
            degrees = self._choose(graph, sample)
        if (size := degrees.sequence * degrees.patches) > 1:
            first = self.rank - self.rank % size
            team = Team(tuple(range(first, first + size)), self.rank - first)
            if degrees.patches > 1:
                patches = Patches(by_heads=degrees.sequence > 1, may_be_stale=bool(degrees.stale_after))
                Follower(graph, sample, team, "rows").run(patches.mixers)
            else:
                mixers: dict[Any, Mixer] = {ATTENTION: begin_at_attention, Hole: layer_on_share}
                Follower(graph, sample, team, "tokens").run(mixers)
        return degrees

    def _choose(self, graph: Graph, sample: Node) -> Parallel:
        """The halves of a batch are split here and now, if they can be: that takes one exchange."""
        degrees = Parallel()
        if self.ranks % 2 == 0:
            try:
                self._split_batch(graph, sample)
                degrees = Parallel(guidance=2)
            except CannotSplit:
                pass
        rest, maps = self.ranks // degrees.guidance, depending_on([sample], graph.nodes)
        has_halos = any(window.reach > window.stride for window in filter(None, map(window_of, maps)))
        return replace(degrees, patches=rest) if has_halos else replace(degrees, sequence=rest)

    def _split_batch(self, graph: Graph, sample: Node) -> None:
        """Ranks that exchange at every layer are neighbours, so the halves lie far apart."""
        batch = shape(sample)[0] if shape(sample) else 1
        if batch % 2:
            raise CannotSplit(
                f"its batch of {batch} has no halves. The pipeline runs without guidance, "
                "or makes a call of its own for each prompt"
            )
        half = self.ranks // 2
        team = Team((self.rank % half, self.rank % half + half), self.rank // half)
        follower, share = Follower(graph, sample, team, "a batch's images"), Share.even(0, batch, 2)
        follower.hold(sample, share, follower.take(sample, share))
        follower.run({Hole: layer_on_share})
