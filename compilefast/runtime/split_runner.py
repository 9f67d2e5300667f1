"""A runner whose programs are one rank's share. Every run lies between two votes of all ranks."""

import traceback
import weakref
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from compilefast.counters import Counters
from compilefast.errors import ParallelError, reason_of
from compilefast.graph.nodes import Spec
from compilefast.graph.record import Recording
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.parallel.agreement import Agreement
from compilefast.parallel.degrees import Parallel
from compilefast.parallel.split import Split
from compilefast.parallel.wire import Traffic, Wire
from compilefast.runtime.buffers import Buffer
from compilefast.runtime.call import Call
from compilefast.runtime.execution import Execution, lane_of
from compilefast.runtime.occasion import Occasion
from compilefast.runtime.program import Program
from compilefast.runtime.runner import Runner
from compilefast.runtime.weights import Weights


class _Before(NamedTuple):
    has_previous_step: bool
    has_graphs: list[bool]  # for an exact step, and for a stale one


class _After(NamedTuple):
    lacked_memory: bool
    has_graphs: bool


class SplitRunner(Runner):
    def __init__(
        self, options: Options, counters: Counters, lock: ProcessLock, agreement: Agreement, is_vae: bool
    ) -> None:
        super().__init__(options, counters, lock)
        assert options.parallel
        self._agreement, self._mesh, self._is_vae = agreement, agreement.mesh, is_vae
        self._wanted = Parallel(patches=self._mesh.ranks) if is_vae else options.parallel
        self._stale_after = self._wanted.stale_after if isinstance(self._wanted, Parallel) else None
        self._traffic: weakref.WeakKeyDictionary[Program, Traffic] = weakref.WeakKeyDictionary()
        # An execution's CUDA graphs point to its buffer for the previous step's exchanges.
        self._kept: weakref.WeakKeyDictionary[Execution, Buffer] = weakref.WeakKeyDictionary()
        self._owes_exchanges = False
        self._mesh.users.add(self)
        if self._stale_after:
            counters.note("stale", f"stale_after={self._stale_after} changes the image")

    def add(
        self, key: Hashable, recording: Recording, weights: Weights, call: Call, occasion: Occasion
    ) -> Program:
        split = Split(self._wanted, self._mesh.rank, self._mesh.ranks, is_optional=self._is_vae)
        program = super().add(key, recording, weights, call, replace(occasion, rewrite=split))
        assert split.traffic
        self._traffic[program] = split.traffic
        return program

    def release(self, owner: Hashable = None) -> None:
        """NCCL waits for its graphs to go, so a traceback that holds an execution must not keep them."""
        for execution in self._executions:
            execution.drop_graphs(captures_again=False)
        super().release(owner)

    def can_replay(self, program: Program, weights: Weights, occasion: Occasion) -> bool:
        """Never on trust: one rank alone could not take it back."""
        return False

    def run(self, program: Program, weights: Weights, call: Call, occasion: Occasion) -> list[Tensor]:
        traffic, branch = self._traffic[program], occasion.branch
        kept = self._buffer_for(traffic, occasion)
        # The buffer has a fixed address, and is this loop's for as long as it has this loop's mark.
        owner = weakref.ref(branch), weakref.ref(program)
        occasion, replayed = self._agree(
            program, weights, occasion, kept and kept.mark == (owner, branch.step - 1)
        )
        wire = Wire(self._mesh, traffic, kept.tensor if kept else None, occasion.is_stale)
        if kept:
            kept.mark = None
        outputs, self._owes_exchanges = None, True
        try:
            with wire.in_use():
                outputs = super().run(program, weights, call, occasion)
        except Exception as error:
            if lacks_memory := isinstance(error, torch.OutOfMemoryError):
                traceback.clear_frames(error.__traceback__)  # they hold the failed run's tensors
            if self._owes_exchanges and not isinstance(error, ParallelError):
                self._see_through(wire, replayed)
            if not lacks_memory:
                raise
        finally:
            execution = self._executions.find(program, weights, occasion)
            if execution and kept:
                self._kept[execution] = kept
        self._conclude(execution, lacked_memory=outputs is None)
        assert outputs is not None
        if kept:
            kept.mark = owner, branch.step
        self._mesh.traffic[self._counters.name] = traffic
        self._counters.note("ranks", str(traffic))
        return outputs

    def _buffer_for(self, traffic: Traffic, occasion: Occasion) -> Buffer | None:
        if not traffic.kept_at:
            return None
        spec = Spec((traffic.kept_bytes,), torch.uint8, traffic.transfers[0].device)
        lane = "previous step", lane_of(replace(occasion, is_stale=False))
        with torch.inference_mode(False):
            return self._buffers.take([(lane, spec, torch.contiguous_format)])[0]

    def _agree(
        self, program: Program, weights: Weights, occasion: Occasion, has_previous_step: object
    ) -> tuple[Occasion, Execution | None]:
        """The kind of step, and its execution if it is replayed. NCCL wants that of all ranks or none."""
        kinds = [replace(occasion, is_stale=is_stale) for is_stale in (False, True)]
        executions = [self._executions.find(program, weights, kind) for kind in kinds]
        subject = {
            "their weights": f"{len(weights.tensors)} tensors of {weights.nbytes} bytes",
            "their exchanges": self._traffic[program].digest,
        }
        own = _Before(bool(has_previous_step), [bool(each and each.graphs) for each in executions])
        votes = [_Before(*vote) for vote in self._agreement.vote(subject, own)]
        is_due = self._stale_after is not None and occasion.branch.step >= self._stale_after
        is_stale = is_due and all(vote.has_previous_step for vote in votes)
        replays = all(vote.has_graphs[is_stale] for vote in votes)
        if (execution := executions[is_stale]) and execution.graphs and not replays:
            execution.drop_graphs(captures_again=True)
        return kinds[is_stale], execution if replays else None

    def _execute(
        self, execution: Execution, weights: Weights, call: Call, occasion: Occasion
    ) -> list[Tensor]:
        outputs = super()._execute(execution, weights, call, occasion)
        self._owes_exchanges = False
        return outputs

    def _see_through(self, wire: Wire, replayed: Execution | None) -> None:
        """The others are in the middle of their runs, and have to get to the end. Their results are void."""
        try:
            if replayed:
                replayed.replay_last_segment()  # it has all the exchanges, and needs no memory
            else:
                wire.drain()
        except RuntimeError as error:
            raise self._mesh.break_off(f"it cannot finish its exchanges ({reason_of(error)})") from None

    def _conclude(self, execution: Execution | None, lacked_memory: bool) -> None:
        own = _After(lacked_memory, bool(execution and execution.graphs))
        votes = [_After(*vote) for vote in self._agreement.vote({}, own)]
        if short := [rank for rank, vote in enumerate(votes) if vote.lacked_memory]:
            raise torch.OutOfMemoryError(f"rank {short[0]} ran out of memory")
        if execution and len({vote.has_graphs for vote in votes}) > 1:
            execution.drop_graphs(captures_again=False)
            execution.shortfall = execution.shortfall or "it runs without a CUDA graph, as another rank does"
        self._agreement.close()
