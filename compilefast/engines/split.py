"""The fused engine on several ranks: all compute on rank 0's inputs, and each returns the whole result."""

import re
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from compilefast.counters import Counters
from compilefast.engines.examiner import Examiner
from compilefast.engines.fallback import Original
from compilefast.engines.fused import FusedEngine
from compilefast.engines.role import Role
from compilefast.errors import Deferred, Unsupported
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.parallel.agreement import Agreement
from compilefast.parallel.inputs import Sent, from_first_rank
from compilefast.parallel.mesh import Mesh
from compilefast.runtime.call import Call
from compilefast.runtime.capture import caller_is_capturing
from compilefast.runtime.loop import Branch
from compilefast.runtime.occasion import Occasion
from compilefast.runtime.split_runner import SplitRunner


class SplitEngine(FusedEngine):
    def __init__(
        self,
        role: Role,
        examiner: Examiner,
        options: Options,
        counters: Counters,
        lock: ProcessLock,
        mesh: Mesh,
    ) -> None:
        self._agreement = Agreement(mesh)
        runner = SplitRunner(options, counters, lock, self._agreement, is_vae=role.is_vae_half)
        super().__init__(role, examiner, runner, counters)
        self._sent: weakref.WeakKeyDictionary[Branch, Sent] = weakref.WeakKeyDictionary()

    def together(self, fast: Callable[[], Any], original: Original) -> Any:
        """`fast` leads to `run`. If it fails on any rank, before that or within it, it fails on all."""
        try:
            return self._agreement.call(fast, is_callers_error=lambda: original.has_failed)
        except Unsupported as refusal:  # Regions may yet make it a fast call, with no word of the ranks.
            warn = not (self._role.is_vae_half or isinstance(refusal, Deferred))
            self._counters.note("ranks", f"every rank computes all of it: {refusal}", warn)
            raise

    def run(self, module: nn.Module, call: Call, original: Original, occasion: Occasion) -> Any:
        if caller_is_capturing():
            raise Deferred("the ranks cannot agree within the caller's own CUDA graph capture")
        branch = occasion.branch
        subject = {
            "the model": self._counters.name,
            "the step": f"step {branch.step}, call {branch.number}",
            **{name: _without_devices(value) for name, value in call.signature.arguments},
            **{name: _without_devices(value) for name, value in call.signature.switches},
        }
        marks, sent = branch.mark_conditioning(call), self._sent.setdefault(branch, {})
        tensors = from_first_rank(self._agreement, subject, call.tensors, marks, sent)
        # Nothing is late: two models' exchanges must not run side by side.
        return super().run(module, replace(call, tensors=tensors, late=[]), original, occasion)


def _without_devices(value: Any) -> str:
    return re.sub(r", index=\d+", "", repr(value))
