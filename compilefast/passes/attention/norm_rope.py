"""cat(rope(norm(text)), rope(norm(image))) for Q and K, and cat(text, image) for V, are one op.

Any of the three steps may be missing, and the join may come at any point. The results lie with tokens before
heads. Attention's output then lies so too, and reaches its projection without a copy.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit_outputs,
    is_call,
    permutation,
    permuted,
    reshaped,
    shape,
    spec,
    stage,
)
from compilefast.ops.attention.norm_rope import Form, norm_rope
from compilefast.passes.attention.matchers import SWAP_HEADS_AND_TOKENS, token_slice
from compilefast.passes.attention.runs import Place, Run, RunReader, norm_anchors
from compilefast.passes.attention.tables import Tables
from compilefast.passes.views import is_float


class Operand(NamedTuple):
    place: Place
    reader: Node
    runs: list[Run]

    @property
    def sizes(self) -> tuple[int, ...]:
        """B, L, H and D."""
        sizes = shape(self.place.node)
        return tuple(sizes[dim] for dim in SWAP_HEADS_AND_TOKENS) if self.place.heads_first else sizes

    @property
    def launch(self) -> tuple[int, ...]:
        """All that operands must have in common to share one."""
        batch, _, _, head_size = self.sizes
        return stage(self.place.node), batch, head_size, *(len(run.tokens) for run in self.runs)


def fuse_norm_rope(graph: Graph) -> int:
    attentions = list(calls_to(graph, aten.scaled_dot_product_attention.default))
    anchors, tables, matches = norm_anchors(graph) if attentions else {}, Tables(), 0
    for attention in attentions:
        pending = list(_operands(attention, anchors))
        while pending:
            group = [pending.pop(0)]
            k = _take(pending, group, _is_prepared_alike)
            v = _take(pending, group, lambda _, operand: all(run.is_bare for run in operand.runs))
            _fuse(group[0], k, v, tables)
            matches += 1
            pending = list(_operands(attention, anchors)) if pending else []  # they may read what has gone
    return matches


def _operands(attention: Node, anchors: dict[Node, Node]) -> Iterator[Operand]:
    """Those of Q, K and V that have a norm, a turn or a join."""
    for node in dict.fromkeys(arguments(attention)[:3]):
        if is_float(node) and len(shape(node)) == 4 and 0 not in shape(node):
            place, reader = _before_repeats(node, attention)
            operand = Operand(place, reader, [])
            *_, heads, head_size = operand.sizes
            runs = RunReader(heads, head_size, spec(node).dtype, anchors).read(place)
            if len(runs) > 1 or not runs[0].is_bare:
                yield operand._replace(runs=runs)


def _before_repeats(node: Node, attention: Node) -> tuple[Place, Node]:
    """Keys that several heads share are prepared before they are repeated. Returns their reader too."""
    is_swapped = permutation(node) == SWAP_HEADS_AND_TOKENS
    reader = arguments(node)[0] if is_swapped else node
    if is_call(reader, aten.reshape.default) and is_call(
        reader.args[0], aten.expand.default, aten.repeat.default
    ):
        reader = arguments(arguments(reader)[0])[0]
        is_repeat = is_call(reader, aten.reshape.default)
    else:
        is_repeat = is_call(reader, aten.repeat_interleave.self_int)
    if is_repeat and len(shape(source := arguments(reader)[0])) == 4:
        return Place(source, not is_swapped), reader
    return Place(node, True), attention


def _take(
    pending: list[Operand], group: list[Operand], suits: Callable[[Operand, Operand], bool]
) -> Operand | None:
    """Move the first that `suits` the group's first, and can share its launch, to the group."""
    for operand in pending:
        members = [*group, operand]
        latest = max(node for member in members for run in member.runs for node in run.inputs)
        is_in_time = all(latest < member.reader for member in members)
        if operand.launch == group[0].launch and is_in_time and suits(group[0], operand):
            pending.remove(operand)
            group.append(operand)
            return operand
    return None


def _is_prepared_alike(q: Operand, k: Operand) -> bool:
    pairs = zip(q.runs, k.runs, strict=True)
    return all((a.norm_variant, a.turn) == (b.norm_variant, b.turn) for a, b in pairs)


def _fuse(q: Operand, k: Operand | None, v: Operand | None, tables: Tables) -> None:
    group = [operand for operand in (q, k, v) if operand]
    before = min(operand.reader for operand in group)
    args: list[Any] = []
    for index, run in enumerate(q.runs):
        norms = [operand and operand.runs[index].norm for operand in (q, k)]
        args += [operand and _rows_of(before, operand, operand.runs[index]) for operand in (q, k, v)]
        args += [norm and norm.weight for norm in norms] + [norm and norm.bias for norm in norms]
        args += tables.emit(before, run.turn, q.sizes[3]) if run.turn else [None, None]
    flat = [(batch, tokens, heads * size) for batch, tokens, heads, size in (o.sizes for o in group)]
    specs = tuple(spec(q.place.node)._replace(shape=sizes) for sizes in flat)
    for operand, joint in zip(group, emit_outputs(before, specs, norm_rope, *args, _form(q)), strict=True):
        heads = reshaped(before, joint, operand.sizes)
        new = permuted(before, heads, SWAP_HEADS_AND_TOKENS) if operand.place.heads_first else heads
        for user in [user for user in operand.place.node.users if user > new]:
            user.replace_input_with(operand.place.node, new)


def _rows_of(before: Node, operand: Operand, run: Run) -> Node:
    """The run's source as [B, L, H*D]."""
    x, (batch, _, heads, size) = run.source.node, operand.sizes
    x = permuted(before, x, SWAP_HEADS_AND_TOKENS) if run.source.heads_first else x
    return token_slice(before, reshaped(before, x, (batch, run.source.tokens, heads * size)), run.tokens)


def _form(q: Operand) -> Form:
    rotation = next((run.turn.angles.rotation for run in q.runs if run.turn), None)
    if not (norm := q.runs[0].norm):
        return Form(q.sizes[3], rotation=rotation)
    return Form(q.sizes[3], "layer" if norm.centred else "rms", len(shape(norm.x)) == 3, norm.eps, rotation)
