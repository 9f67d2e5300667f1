"""GroupNorm's moments over all patches, in the form that `normalize` reads (`ops/norm/group_moments.py`)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    Spec,
    arguments,
    aten,
    calls_to,
    emit_outputs,
    emit_view,
    is_call,
    is_only_use,
    replace,
    reshaped,
    same_dtype,
    shape,
    spec,
    stage,
)
from compilefast.ops.linear.bias_residual import bias_residual
from compilefast.ops.norm.group_moments import join_patches, measure_groups
from compilefast.parallel.exchanges import Exchange
from compilefast.parallel.follow import add
from compilefast.parallel.wire import Team, Transfer, current_wire
from compilefast.passes.linear.matchers import Terms, as_terms
from compilefast.passes.views import as_piece


@dataclass(frozen=True, eq=False)
class AllMoments(Exchange):
    """From a patch's records [ranks, N, groups, 4] to the whole map's moments [N, C, 1, 4]."""

    channels: int
    __name__ = "all_moments"

    def __call__(self, own: Tensor) -> Tensor:
        wire, rank = current_wire.get(), self.transfer.team.rank
        is_stale = wire.is_stale and self.transfer.may_be_stale
        with wire.trade(self.transfer, own) as flat:
            return join_patches(flat.view(own.shape), own[0], rank, is_stale, self.channels)


def moments_of_all(before: Node, patch: Node, groups: int, team: Team, may_be_stale: bool) -> Node:
    """`patch` is [N, *, C]."""
    (images, *_, channels), dtype, device = spec(patch)
    records = Spec((team.size, images, groups, 4), torch.promote_types(dtype, torch.float32), device)
    _, own = emit_outputs(before, (spec(patch), records), measure_groups, patch, groups, team.size)
    table = ((images * groups * 4 * records.dtype.itemsize,) * team.size,) * team.size
    exchange = AllMoments(Transfer(team, table, device, may_be_stale), channels)
    return add(before, exchange, own, like=own, sizes=(images, channels, 1, 4))


def add_while_measuring(graph: Graph) -> None:
    """measure(x[rows] + bias + other) is one op. The passes leave these adds, as they see no GroupNorm."""
    for node in calls_to(graph, measure_groups):
        (total, groups, copies), (records,) = arguments(node), node.users
        if not is_call(total, bias_residual, aten.add.Tensor) or stage(total) is not stage(node):
            continue
        x, bias, other = Terms(*arguments(total)) if total.target is bias_residual else as_terms(total)
        _, *space, channels = shape(total)
        if x is total or shape(x) != shape(total) or not same_dtype(total, x, bias, other):
            continue
        shift, residual = None, other
        if other and shape(other) != shape(total):
            if shape(other)[1:] != (*[1] * len(space), channels):
                continue
            shift, residual = reshaped(total, other, (shape(other)[0], channels)), None
        if not bias and (found := _before_bias(total, x)):
            x, bias = found
        elif not bias and residual and (found := _before_bias(total, residual)):
            (x, bias), residual = found, x
        args = x, groups, copies, bias, shift, residual
        new_total, new_records = emit_outputs(total, (spec(total), spec(records)), measure_groups, *args)
        total.replace_all_uses_with(new_total)
        replace(records, new_records)


def _before_bias(before: Node, rows: Node) -> tuple[Node, Node] | None:
    """The same rows without their bias, and the bias, if they are those kept of a convolution's window."""
    piece = as_piece(rows) if is_only_use(rows, aten.slice.Tensor) else None
    if not piece or piece.dim == len(shape(rows)) - 1 or not is_only_use(piece.whole, bias_residual):
        return None
    x, bias, residual = Terms(*arguments(piece.whole))
    if residual or not bias:
        return None
    return emit_view(before, aten.slice.Tensor, x, *piece[1:], shape=shape(rows)), bias
