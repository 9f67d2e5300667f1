"""The nodes at which ranks meet. Each makes one transfer, with the dimension that is split outermost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from compilefast.graph.nodes import Spec
from compilefast.parallel.shares import Share, Span, overlaps
from compilefast.parallel.wire import Team, Transfer, current_wire

_WORDS = {8: torch.int64, 16: torch.complex128}  # by their bytes; a copy keeps any bits


@dataclass(frozen=True, eq=False)
class Exchange:
    transfer: Transfer
    has_effects = True  # the other ranks count on it, whether or not this one reads its result
    is_capturable = True


@dataclass(frozen=True, eq=False)
class Fetch(Exchange):
    """From the indices that each rank holds to those that it wants: a halo, or all of them."""

    dim: int
    outgoing: list[Span]  # of this rank's tensor, for one rank after another
    pieces: list[tuple[bool, Span]]  # of the result: whether it was received, and where it lies
    __name__ = "fetch"

    @classmethod
    def of(cls, x: Spec, held: Share, wanted: Share, team: Team, may_be_stale: bool) -> "Fetch":
        found = [[list(overlaps(have, want)) for want in wanted.spans] for have in held.spans]
        width = math.prod(x.shape[: held.dim] + x.shape[held.dim + 1 :]) * x.dtype.itemsize
        table = tuple(
            tuple(width * sum(b - a for _, (a, b) in parts) * (i != j) for j, parts in enumerate(row))
            for i, row in enumerate(found)
        )
        others = [rank for rank in range(team.size) if rank != team.rank]
        pieces, end = [(at, False, span) for at, span in found[team.rank][team.rank]], 0
        for at, (start, stop) in (part for rank in others for part in found[rank][team.rank]):
            pieces.append((at, True, (end, end := end + stop - start)))
        outgoing = [span for rank in others for _, span in found[team.rank][rank]]
        transfer = Transfer(team, table, x.device, may_be_stale)
        return cls(transfer, held.dim, outgoing, [piece[1:] for piece in sorted(pieces)])

    def __call__(self, x: Tensor) -> Tensor:
        own = x.movedim(self.dim, 0)
        sent = torch.cat([own[start:stop] for start, stop in self.outgoing or [(0, 0)]])
        count = sum(stop - start for is_received, (start, stop) in self.pieces if is_received)
        with current_wire.get().trade(self.transfer, sent) as flat:
            sources = x, flat.view(count, *own.shape[1:]).movedim(0, self.dim)
            pieces = self.pieces or [(False, (0, 0))]
            return torch.cat(
                [sources[which].narrow(self.dim, a, b - a) for which, (a, b) in pieces], self.dim
            )


@dataclass(frozen=True, eq=False)
class AllKeys(Exchange):
    """Parts [B, own tokens, *] become one tensor [B, all tokens, all parts' columns].

    This rank's tokens come first, and then the others' in the order of their ranks. So the last copy that is
    sent and all that is received lie side by side, and are the result.
    """

    tokens: list[int]  # of each rank
    __name__ = "all_keys"

    @classmethod
    def of(cls, result: Spec, tokens: list[int], team: Team, may_be_stale: bool) -> "AllKeys":
        unit, ranks = result.shape[0] * result.shape[2] * result.dtype.itemsize, range(team.size)
        table = tuple(tuple(unit * tokens[i] * (i != j) for j in ranks) for i in ranks)
        return cls(Transfer(team, table, result.device, may_be_stale), tokens)

    def __call__(self, *parts: Tensor) -> Tensor:
        (batch, own, _), copies = parts[0].shape, len(self.tokens) - 1
        row, total = (batch, sum(part.shape[2] for part in parts)), sum(self.tokens)
        if self.transfer.may_be_stale:  # What is sent is held until the step ends, and the result is not.
            sent, result = parts[0].new_empty(copies * own, *row), parts[0].new_empty(total, *row)
        else:
            both = parts[0].new_empty((copies - 1) * own + total, *row)
            sent, result = both[: copies * own], both[(copies - 1) * own :]
        places = sent.view(copies, own, *row).split([part.shape[2] for part in parts], 3)
        for place, part in zip(places, parts, strict=True):
            _copy(place, part.transpose(0, 1))
        with current_wire.get().trade(self.transfer, sent, result[own:]) as flat:
            if self.transfer.may_be_stale:
                torch.cat([sent[:own].view(-1), flat], out=result.view(-1))
        return result.transpose(0, 1)


@dataclass(frozen=True, eq=False)
class ToHeads(Exchange):
    """Q, K and V [B, own tokens, all heads] become one tensor [B, all tokens, 3 * own heads]."""

    tokens: list[int]  # of each rank, in whose order they come
    widths: list[int]  # of each rank's heads
    __name__ = "to_heads"

    @classmethod
    def of(cls, q: Spec, tokens: list[int], widths: list[int], team: Team) -> "ToHeads":
        unit = 3 * q.shape[0] * q.dtype.itemsize
        table = tuple(tuple(unit * count * width for width in widths) for count in tokens)
        return cls(Transfer(team, table, q.device), tokens, widths)

    def __call__(self, *qkv: Tensor) -> Tensor:
        sent = qkv[0].new_empty(3 * qkv[0].numel())
        for index, x in enumerate(qkv):
            for packed, columns in _blocks(sent, x, self.widths, 3):
                _copy(packed[:, :, :, index], columns)
        with current_wire.get().trade(self.transfer, sent) as flat:
            return flat.view(sum(self.tokens), len(qkv[0]), -1).transpose(0, 1)


@dataclass(frozen=True, eq=False)
class ToTokens(Exchange):
    """The way back: [B, all tokens, own heads] becomes [B, own tokens, all heads]."""

    tokens: list[int]
    widths: list[int]
    __name__ = "to_tokens"

    @classmethod
    def of(cls, x: Spec, tokens: list[int], widths: list[int], team: Team) -> "ToTokens":
        unit = x.shape[0] * x.dtype.itemsize
        table = tuple(tuple(unit * count * width for count in tokens) for width in widths)
        return cls(Transfer(team, table, x.device), tokens, widths)

    def __call__(self, x: Tensor) -> Tensor:
        result = x.new_empty(len(x), self.tokens[self.transfer.team.rank], sum(self.widths))
        with current_wire.get().trade(self.transfer, x.transpose(0, 1)) as flat:
            for packed, columns in _blocks(flat, result, self.widths, 1):
                _copy(columns, packed[:, :, :, 0])
        return result


def _blocks(flat: Tensor, x: Tensor, widths: Sequence[int], parts: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each run of ranks with as many heads: `flat` [R, T, B, parts, W], and `x` [R, T, B, W]."""
    (batch, tokens, _), start = x.shape, 0
    for width, run in groupby(widths):
        ranks, unit = len(list(run)), tokens * batch * parts
        stop = start + ranks * width
        packed = flat[start * unit : stop * unit].view(ranks, tokens, batch, parts, width)
        yield packed, x[:, :, start:stop].unflatten(2, (ranks, width)).permute(2, 1, 0, 3)
        start = stop


def _copy(destination: Tensor, source: Tensor) -> None:
    """PyTorch moves strided tensors an element at a time, so the elements are made wide."""
    pair = destination, source
    if all(x.stride(-1) == 1 for x in pair):
        steps = (n for x in pair for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
        if word := _WORDS.get(math.gcd(max(_WORDS), math.gcd(*steps) * source.element_size())):
            destination, source = destination.view(word), source.view(word)
    destination.copy_(source)
