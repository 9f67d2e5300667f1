"""The default engine: record the call, rewrite it with fused ops, replay it from a CUDA graph."""

import functools
import time
from itertools import chain
from typing import Any

import torch
from torch import nn

from compilefast.counters import Counters
from compilefast.engines.causes import History
from compilefast.engines.examiner import Examiner, Key
from compilefast.engines.fallback import Original
from compilefast.engines.replay import deliver, run_again, run_first
from compilefast.engines.role import Role
from compilefast.errors import Unsupported
from compilefast.guard.modes import require_plain_inference
from compilefast.guard.snapshot import Snapshot
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.runtime.call import Call
from compilefast.runtime.capture import caller_is_capturing
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.runtime.memory import with_room
from compilefast.runtime.overlap import leave_mark
from compilefast.runtime.program import Program
from compilefast.runtime.runner import Runner

Layout = torch.memory_format | None


class FusedEngine:
    def __init__(self, role: Role, options: Options, counters: Counters, lock: ProcessLock) -> None:
        self.examiner = Examiner(role)
        self._role = role
        self._counters = counters
        self._history = History(once_an_image=role.is_vae_half)
        self._leaves_marks = role.feeds_unet and "overlap_controlnet" not in options.disable
        self._runner = Runner(
            options,
            counters,
            lock,
            in_loop=role.timestep is not None,
            # A VAE's kernels outlast their launches, and a graph would hold its gigabytes for good.
            use_graphs=not role.is_vae_half,
        )

    def run(self, module: nn.Module, call: Call, original: Original, timestep: Any, layout: Layout) -> Any:
        if self._leaves_marks and call.tensors and call.tensors[0].is_cuda and not caller_is_capturing():
            leave_mark(call.tensors, call.tensors[0].device)
        attempt = functools.partial(self._attempt, module, call, original, timestep, layout)
        return with_room(attempt, call.tensors, lambda: not original.has_failed)

    def release(self) -> None:
        """All its memory goes with the last reference."""

    def _attempt(
        self, module: nn.Module, call: Call, original: Original, timestep: Any, layout: Layout
    ) -> Any:
        # The GPU may be idle until this launch, so the guard runs behind it.
        snapshot = self.examiner.latest
        key = self.examiner.key(snapshot, call, checked=False) if snapshot else None
        if snapshot and key and not original.has_run and (program := self._on_trust(key, snapshot, call)):
            outputs = self._runner.run(program, snapshot.weights, call, timestep, layout)
            if (
                snapshot.has_same_objects(module)
                # Within a loop, a weight that changed its form in place has also changed its version.
                and (self._runner.reused_weights or snapshot.weights.have_their_form())
                and key == self.examiner.key(snapshot, call)
            ):
                self._replayed(key, snapshot, call)
                return deliver(program, outputs, snapshot.weights, call, is_done=False)

        self.examiner.refuse_if_restless(module, call, original)
        snapshot = self._usable_snapshot(module, call)
        key = self.examiner.key(snapshot, call)
        if not original.has_run and (program := self._runner.find(key, snapshot.weights, call)):
            result = run_again(self._runner, program, snapshot.weights, call, timestep, layout)
            self._replayed(key, snapshot, call)
            return result
        with garbage_collection_paused():
            return self._first_call(module, call, original, timestep, layout)

    def _on_trust(self, key: Key, snapshot: Snapshot, call: Call) -> Program | None:
        """A program that is safe to run before the module is checked, if there is one."""
        if (
            torch.is_grad_enabled()
            or not call.tensors
            or not call.tensors[0].is_cuda
            or caller_is_capturing()
        ):
            return None
        program = self._runner.programs.find_unconditional(key)
        return program if program and self._runner.can_replay(program, snapshot.weights) else None

    def _usable_snapshot(self, module: nn.Module, call: Call) -> Snapshot:
        snapshot = self.examiner.snapshot(module)
        if snapshot.refusal:
            self._runner.release()  # offloading, for one, is there to save memory
            raise Unsupported(snapshot.refusal)
        require_plain_inference(chain(snapshot.weights.tensors, call.tensors))
        return snapshot

    def _first_call(
        self, module: nn.Module, call: Call, original: Original, timestep: Any, layout: Layout
    ) -> Any:
        started = time.perf_counter()
        self._role.prepare(module, call.arguments[1])
        snapshot = self.examiner.snapshot(module)
        key = self.examiner.key(snapshot, call)
        cause = self._history.cause(key, snapshot.rows)
        if original.before is None:
            self._history.require_prospect(key, cause, [tensor.shape for tensor in call.tensors])
            try:
                self.examiner.watch(module, snapshot, call, original)
            except Unsupported as refusal:
                if type(refusal) is Unsupported:
                    self._runner.programs.refuse(self.examiner.key(snapshot, call), str(refusal))
                raise
            snapshot = self.examiner.snapshot(module)
            key = self.examiner.key(snapshot, call)
        record = functools.partial(self.examiner.record, module, snapshot)
        result = run_first(self._runner, key, record, snapshot.weights, call, original, timestep, layout)
        self._history.ran(key, snapshot.rows, is_replay=False)
        self._counters.log_recording(cause, time.perf_counter() - started)
        return result

    def _replayed(self, key: Key, snapshot: Snapshot, call: Call) -> None:
        self.examiner.settled(call)
        self._history.ran(key, snapshot.rows, is_replay=True)
