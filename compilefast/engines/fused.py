"""The default engine: record the call, rewrite it with fused ops, replay it from a CUDA graph."""

import functools
import time
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from compilefast.counters import Counters
from compilefast.engines.causes import History
from compilefast.engines.examiner import Examiner, Key
from compilefast.engines.fallback import Original
from compilefast.engines.precedents import Precedents
from compilefast.engines.replay import deliver, run_again, run_first
from compilefast.engines.role import Role
from compilefast.errors import Obstructed, Unsupported
from compilefast.graph.record import Recording
from compilefast.guard.modes import require_plain_inference
from compilefast.guard.snapshot import Snapshot
from compilefast.guard.watched_call import Evidence
from compilefast.ops.precompile import starting_triton
from compilefast.runtime.call import Call
from compilefast.runtime.capture import caller_is_capturing
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.runtime.memory import with_room
from compilefast.runtime.occasion import FRUGAL, Occasion
from compilefast.runtime.program import Program
from compilefast.runtime.runner import Runner


class FusedEngine:
    """For one module's own `forward`. A region has its `path` in the component, and shares its runner."""

    def __init__(
        self, role: Role, examiner: Examiner, runner: Runner, counters: Counters, path: str = ""
    ) -> None:
        self.examiner = examiner
        self.owner = runner.admit(examiner.let_go)
        self._role = role
        self._counters = counters
        self._history = History(once_an_image=role.is_vae_half)
        self._precedents = Precedents(examiner)
        self._runner = runner
        self._path = path

    def run(self, module: nn.Module, call: Call, original: Original, occasion: Occasion) -> Any:
        attempt = functools.partial(self._attempt, module, call, original, occasion)
        return with_room(attempt, call.tensors, lambda: not original.has_failed)

    def release(self) -> None:
        self._runner.release(self.owner)

    def _attempt(self, module: nn.Module, given: Call, original: Original, occasion: Occasion) -> Any:
        # The GPU may be idle until this launch, so the guard runs behind it.
        snapshot = self.examiner.latest
        call = self.examiner.as_recorded(module, snapshot, given) if snapshot else given
        may_trust = snapshot and not snapshot.paused  # custom code cannot be taken back
        key = (
            self.examiner.key(snapshot, call, occasion.terms, checked=False)
            if snapshot and may_trust
            else None
        )
        if (
            snapshot
            and key
            and not original.has_run
            and (program := self._on_trust(key, snapshot, call, occasion))
        ):
            outputs = self._runner.run(program, snapshot.weights, call, occasion)
            if (
                snapshot.has_same_objects(module)
                # Within a loop, a weight that changed its form in place has also changed its version.
                and (self._runner.reused_weights or snapshot.weights.have_their_form())
                and key == self.examiner.key(snapshot, call, occasion.terms)
            ):
                self._replayed(key, snapshot, call)
                return deliver(program, outputs, snapshot.weights, call, is_done=False)

        self.examiner.refuse_if_restless(module, given)
        snapshot = self._usable_snapshot(module, given)
        call = self.examiner.as_recorded(module, snapshot, given)
        if snapshot.weights.layers:
            occasion = replace(occasion, terms=FRUGAL)
        if snapshot.paused:
            return self._with_pauses(module, snapshot, call, original, occasion)
        key = self.examiner.key(snapshot, call, occasion.terms)
        if not original.has_run and (program := self._runner.find(key, snapshot.weights, call)):
            result = run_again(self._runner, program, snapshot.weights, call, occasion)
            self._replayed(key, snapshot, call)
            return result
        with garbage_collection_paused():
            return self._first_call(module, call, original, occasion)

    def _with_pauses(
        self, module: nn.Module, snapshot: Snapshot, call: Call, original: Original, occasion: Occasion
    ) -> Any:
        raise Obstructed(snapshot.why_paused)

    def _on_trust(self, key: Key, snapshot: Snapshot, call: Call, occasion: Occasion) -> Program | None:
        """A program that is safe to run before the module is checked, if there is one."""
        if torch.is_grad_enabled() or caller_is_capturing():
            return None
        program = self._runner.programs.find_unconditional(key, snapshot.weights, call)
        return program if program and self._runner.can_replay(program, snapshot.weights, occasion) else None

    def _usable_snapshot(self, module: nn.Module, call: Call) -> Snapshot:
        snapshot = self.examiner.snapshot(module)
        # The snapshot of a module that is refused has no weights, but its parts need gradients as it does.
        weights = (
            module.parameters() if snapshot.refusal or snapshot.weights.layers else snapshot.weights.tensors
        )
        require_plain_inference(chain(weights, call.tensors))
        if snapshot.refusal:
            raise Obstructed(snapshot.refusal)
        return snapshot

    def _first_call(self, module: nn.Module, call: Call, original: Original, occasion: Occasion) -> Any:
        started = time.perf_counter()
        self._role.prepare(module, call)
        snapshot = self.examiner.snapshot(module)
        key = self.examiner.key(snapshot, call, occasion.terms)
        cause = self._history.cause(key, snapshot)
        recording = evidence = None
        if original.before is None:
            self._history.require_prospect(key, cause, call)
            recording = self._precedents.follow(module, snapshot, key, call)
            if recording is None:
                evidence = self._watch(module, snapshot, call, original, occasion)
                snapshot = self.examiner.snapshot(module)
                key = self.examiner.key(snapshot, call, occasion.terms)

        def record(before: Call) -> Recording:
            return recording or self._precedents.record(module, snapshot, key, before, evidence)

        result = run_first(self._runner, key, record, snapshot.weights, call, original, occasion)
        self._recorded(key, snapshot, cause, started)
        return result

    def _watch(
        self, module: nn.Module, snapshot: Snapshot, call: Call, original: Original, occasion: Occasion
    ) -> Evidence:
        try:
            with starting_triton(() if caller_is_capturing() else call.tensors):
                return self.examiner.watch(module, snapshot, call, original)
        except Unsupported as refusal:
            if type(refusal) is Unsupported:
                self._runner.programs.refuse(self.examiner.key(snapshot, call, occasion.terms), str(refusal))
            raise

    def _recorded(self, key: Key, snapshot: Snapshot, cause: str, started: float) -> None:
        self._history.ran(key, snapshot, is_replay=False)
        self._counters.log_recording(
            f"{self._path}: {cause}" if self._path else cause, time.perf_counter() - started
        )

    def _replayed(self, key: Key, snapshot: Snapshot, call: Call) -> None:
        self.examiner.settled(call)
        self._history.ran(key, snapshot, is_replay=True)
