"""One run's transfers. Each is an all-to-all of bytes, whose sizes are known when the program is built."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilefast.parallel.mesh import Mesh

_ALIGNMENT = 256  # bytes

current_wire: ContextVar["Wire"] = ContextVar("current_wire")


class Team(NamedTuple):
    """The ranks between which one dimension is split."""

    members: tuple[int, ...]
    rank: int  # this one's place among them

    @property
    def size(self) -> int:
        return len(self.members)


@dataclass(frozen=True, eq=False)
class Transfer:
    team: Team
    table: tuple[tuple[int, ...], ...]  # bytes, by sender and receiver
    device: torch.device
    may_be_stale: bool = False

    @cached_property
    def sent(self) -> list[int]:
        return list(self.table[self.team.rank])

    @cached_property
    def received(self) -> list[int]:
        return [row[self.team.rank] for row in self.table]

    @property
    def bytes_out(self) -> int:
        """What leaves this rank's card."""
        return sum(self.sent) - self.sent[self.team.rank]


class Traffic:
    """A program's transfers, in the order in which it makes them."""

    def __init__(self, split: str, transfers: Sequence[Transfer]) -> None:
        self.split, self.transfers = split, tuple(transfers)
        self.bytes_out = sum(transfer.bytes_out for transfer in transfers)
        tables = [(transfer.table, transfer.may_be_stale) for transfer in transfers]
        self.digest = hashlib.blake2b(repr(tables).encode(), digest_size=8).hexdigest()
        self.kept_at: dict[Transfer, int] = {}  # where what it receives is kept for the next step
        self.kept_bytes = 0
        for transfer in transfers:
            if transfer.may_be_stale:
                self.kept_at[transfer] = self.kept_bytes
                self.kept_bytes += (sum(transfer.received) // _ALIGNMENT + 1) * _ALIGNMENT

    def __str__(self) -> str:
        return (
            f"{self.split}: {len(self.transfers)} exchanges a call, sending {self.bytes_out / 2**20:.2f} MiB"
        )


class Wire:
    def __init__(self, mesh: Mesh, traffic: Traffic, kept: Tensor | None, is_stale: bool) -> None:
        self.is_stale = is_stale
        self._mesh, self._traffic, self._kept = mesh, traffic, kept
        self._started = 0
        self._pending: list[tuple[Any, Tensor]] = []  # each with what it is still reading

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = current_wire.set(self)
        try:
            yield
        finally:
            current_wire.reset(token)

    @contextmanager
    def trade(self, transfer: Transfer, sent: Tensor, room: Tensor | None = None) -> Iterator[Tensor]:
        """What the others sent, flat. If it may be stale, it is good only within the block.

        At a stale step it is the previous step's. This step's then takes its place, behind the compute. The
        next exact transfer waits for that, and a program ends with one, so none outlasts a CUDA graph.

        A transfer that is never stale can be given the `room` that it is to fill.
        """
        data, size = sent.contiguous().view(-1).view(torch.uint8), sum(transfer.received)
        if transfer.may_be_stale and self._kept is not None:
            received = self._kept.narrow(0, self._traffic.kept_at[transfer], size)
        else:
            received = data.new_empty(size) if room is None else room.view(-1).view(torch.uint8)
        if transfer.may_be_stale and self.is_stale:
            yield received.view(sent.dtype)
            self._start(transfer, data, received, runs_aside=True)
        else:
            self._complete(transfer, data, received)
            yield received.view(sent.dtype)

    def drain(self) -> None:
        """After a failure half way, make the transfers that the others are waiting for, with zeros."""
        for transfer in self._traffic.transfers[self._started :]:
            data, received = (
                torch.zeros(sum(sizes), dtype=torch.uint8, device=transfer.device)
                for sizes in (transfer.sent, transfer.received)
            )
            self._complete(transfer, data, received)

    def _complete(self, transfer: Transfer, data: Tensor, received: Tensor) -> None:
        self._wait()  # first, since two teams' transfers at once could block each other
        self._start(transfer, data, received, runs_aside=False)
        self._wait()

    def _start(self, transfer: Transfer, data: Tensor, received: Tensor, runs_aside: bool) -> None:
        sizes = transfer.received, transfer.sent
        work = self._mesh.all_to_all(transfer.team.members, received, data, sizes, runs_aside)
        self._pending.append((work, data))
        self._started += 1

    def _wait(self) -> None:
        for work, _ in self._pending:
            self._mesh.wait(work)
        self._pending.clear()
