"""A region's engine. Its programs can stop at a layer with a custom attention processor, and go on after it.

Otherwise each such layer would send all the modules above it to Python. Whatever is unusual about a call
is refused, and those modules are then split as for any other custom code.
"""

import time
from typing import Any, NamedTuple

import torch
from torch import nn

from compilefast.counters import Counters
from compilefast.engines.answers import Answers, Surprise
from compilefast.engines.examiner import Examiner, Key
from compilefast.engines.fallback import Original
from compilefast.engines.fused import FusedEngine
from compilefast.engines.rehearsal import rehearse
from compilefast.engines.replay import run_again
from compilefast.engines.role import Role
from compilefast.errors import Deferred, Failed, Obstructed, is_ours, reason_of
from compilefast.graph.pauses import answered_by
from compilefast.guard.rules import Rules
from compilefast.guard.snapshot import Snapshot
from compilefast.runtime.call import Call
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.runtime.occasion import FRUGAL, Occasion
from compilefast.runtime.program import Program
from compilefast.runtime.runner import Runner

_READ_TOO_EARLY = (
    "an attention processor wrote to another layer's weights; "
    "in that one call, the layers before it in its block may have read the new values"
)


class Paused(NamedTuple):
    name: str
    size: int
    reason: str


class PausingEngine(FusedEngine):
    def __init__(
        self, role: Role, examiner: Examiner, runner: Runner, counters: Counters, path: str, rules: Rules
    ) -> None:
        super().__init__(role, examiner, runner, counters, path)
        self._rules = rules
        self._described: tuple[bytes, list[Paused]] = b"", []

    @property
    def paused(self) -> list[Paused]:
        """The layers that its latest replay left to Python."""
        snapshot = self.examiner.latest
        return self._described[1] if snapshot and snapshot.paused else []

    def _with_pauses(
        self, module: nn.Module, snapshot: Snapshot, call: Call, original: Original, occasion: Occasion
    ) -> Any:
        is_unusual = (
            original.has_run
            or occasion.terms is FRUGAL
            or torch.is_grad_enabled()
            or any(map(torch.is_autocast_enabled, ("cuda", "cpu")))
            or any(map(self._rules.has_meddled, snapshot.paused))
        )
        if is_unusual:
            raise Obstructed(snapshot.why_paused)
        key = self.examiner.key(snapshot, call, occasion.terms)
        if program := self._runner.find(key, snapshot.weights, call):
            self._replayed(key, snapshot, call)
        else:
            with garbage_collection_paused():
                program = self._rehearsed(module, snapshot, key, call, occasion)
        self._describe(module, snapshot)
        answers = Answers(
            module,
            snapshot,
            call,
            original,
            lambda: self.examiner.key(snapshot, call, occasion.terms).surroundings,
        )
        try:
            with answered_by(answers.answer):
                return run_again(self._runner, program, snapshot.weights, call, occasion)
        except Exception as error:
            if original.has_failed or not is_ours(error) or not answers.answered:
                raise
            self._give_up(snapshot, answers)
            if not isinstance(error, Surprise):
                raise
        raise Obstructed(snapshot.why_paused)

    def _rehearsed(
        self, module: nn.Module, snapshot: Snapshot, key: Key, call: Call, occasion: Occasion
    ) -> Program:
        started, cause = time.perf_counter(), self._history.cause(key, snapshot)
        self._history.require_prospect(key, cause, call)
        recording = None
        try:
            recording = rehearse(module, snapshot, self.examiner, call)
            program = self._runner.add(key, recording, snapshot.weights, call, occasion)
        except Exception as error:
            if isinstance(error, Deferred | torch.OutOfMemoryError) or not is_ours(error):
                raise
            # A rehearsal may have failed on its zeros. Any other cause shows again in the module's parts.
            kind, reason = (Failed, reason_of(error)) if recording else (Obstructed, str(snapshot.why_paused))
            self._runner.programs.refuse(key, reason, kind)
            raise kind(reason) from None
        self._recorded(key, snapshot, cause, started)
        return program

    def _give_up(self, snapshot: Snapshot, answers: Answers) -> None:
        answers.leave_the_rest_to_python()
        self._rules.meddlers.update(snapshot.kinds_paused_for)
        if answers.wrote_to_other_layers():
            self._counters.note("written weights", _READ_TOO_EARLY, warn=True)

    def _describe(self, module: nn.Module, snapshot: Snapshot) -> None:
        if self._described[0] != snapshot.structure:
            found = [
                Paused(name, sum(map(torch.numel, layer.parameters())), reason)
                for name, layer in module.named_modules()
                if (reason := self._rules.why_paused(layer))
            ]
            self._described = bytes(snapshot.structure), found
