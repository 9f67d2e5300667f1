"""GroupNorm's moments over all patches, in the form that `normalize` reads (see `ops/norm/moments.py`).

At a stale step they are the previous step's, plus this patch's change since then. That holds for the mean and
for the mean square (DistriFusion, Li et al., 2024). Where it makes the variance negative, the patch's own is
taken.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from compilefast.graph.nodes import Spec
from compilefast.ops.norm.moments import measure
from compilefast.parallel.exchanges import Exchange
from compilefast.parallel.wire import Team, Transfer, current_wire


def moments_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True, eq=False)
class AllMoments(Exchange):
    """From a patch [N, *, C] to records [N, C, ranks, 4]. Each channel has its group's."""

    groups: int
    __name__ = "all_moments"

    @classmethod
    def of(cls, x: Spec, groups: int, team: Team, may_be_stale: bool) -> "AllMoments":
        size = x.shape[0] * groups * 4 * moments_dtype(x.dtype).itemsize
        return cls(Transfer(team, ((size,) * team.size,) * team.size, x.device, may_be_stale), groups)

    def __call__(self, x: Tensor) -> Tensor:
        wire, team = current_wire.get(), self.transfer.team
        own = _merged(measure(x)[1].reshape(len(x), self.groups, -1, 4))
        with wire.trade(self.transfer, own.expand(team.size, -1, -1, -1)) as flat:
            records = flat.view(team.size, *own.shape).permute(1, 2, 0, 3)
            if wire.is_stale and self.transfer.may_be_stale:
                records = _corrected(_merged(records), records[:, :, team.rank], own)[:, :, None]
            by_channel = own.new_empty(len(x), self.groups, x.shape[-1] // self.groups, team.size, 4)
            return by_channel.copy_(records[:, :, None]).flatten(1, 2)


def _merged(records: Tensor) -> Tensor:
    """[..., parts, 4] -> [..., 4]"""
    counts, means, squares, _ = records.unbind(-1)
    count = counts.sum(-1)
    mean = (counts * means).sum(-1) / count
    total = torch.addcmul(squares, counts, (means - mean[..., None]).square()).sum(-1)
    return torch.stack([count, mean, total, total], -1)


def _corrected(everyones: Tensor, before: Tensor, now: Tensor) -> Tensor:
    """Written in deviations, so that a large mean cancels nothing."""
    (count, mean, squares, _), (own_count, old_mean, old_squares, _) = everyones.unbind(-1), before.unbind(-1)
    change, own_variance = now[..., 1] - old_mean, now[..., 2] / own_count
    variance = squares / count + own_variance - old_squares / own_count
    variance = torch.addcmul(variance, change, old_mean - mean, value=2)
    total = torch.where(variance < 0, own_variance, variance) * count
    return torch.stack([count, mean + change, total, total], -1)
