"""A new size is recorded without a call in eager, where it runs only code that a watched call has run.

That call would take as long as all the rest, since cuDNN and cuBLAS make a plan for each of its shapes.
Whatever is unusual about the new call sends it the long way, through a watch of its own.
"""

import functools
from collections import OrderedDict
from types import CodeType

import torch
from torch import nn

from compilefast.engines.examiner import Examiner, Key
from compilefast.engines.wary import ChangesItself, record_warily
from compilefast.errors import is_ours
from compilefast.graph.layouts import Layouts, recorded_with
from compilefast.graph.record import Recording
from compilefast.guard.snapshot import Snapshot
from compilefast.guard.watched_call import Evidence
from compilefast.runtime.call import Call
from compilefast.runtime.capture import caller_is_capturing

_MOST_STATES = 8


class Precedents:
    def __init__(self, examiner: Examiner) -> None:
        self._examiner = examiner
        self._layouts = Layouts()
        # What passed a watch in each state of the module. By address, since hashing code reads all of it.
        self._code: OrderedDict[Key, dict[int, CodeType]] = OrderedDict()
        self._fills_caches = False

    def record(
        self, module: nn.Module, snapshot: Snapshot, key: Key, call: Call, evidence: Evidence | None
    ) -> Recording:
        """A call that has passed its watch, which gave this `evidence`."""
        with recorded_with(self._layouts, skips=False):
            recording = self._examiner.record(module, snapshot, key.terms.shares_blocks, call)
        if evidence and _is_plain(recording) and not (snapshot.has_custom_code or snapshot.weights.layers):
            known = self._code.setdefault(_state_of(key), {})
            known.update((id(code), code) for code, _ in evidence.library_code)
            if len(self._code) > _MOST_STATES:
                self._code.popitem(last=False)
        return recording

    def follow(self, module: nn.Module, snapshot: Snapshot, key: Key, call: Call) -> Recording | None:
        """None if the call has to be watched. It has then left no trace."""
        familiar = self._code.get(_state_of(key))
        if familiar is None or self._fills_caches or caller_is_capturing():
            return None
        record = functools.partial(self._examiner.record, module, snapshot, key.terms.shares_blocks, call)
        try:
            with recorded_with(self._layouts, skips=True):
                recording = record_warily(module, snapshot, record, familiar)
        except Exception as error:  # If it matters, the watched call or its recording will meet it again.
            if isinstance(error, torch.OutOfMemoryError) or not is_ours(error):
                raise
            self._fills_caches |= isinstance(error, ChangesItself)
            return None
        return recording if _is_plain(recording) else None


def _state_of(key: Key) -> Key:
    return key._replace(signature=key.signature._replace(positional=0, arguments=()))


def _is_plain(recording: Recording) -> bool:
    """A tensor that came from a cache outside the module is a condition. Only an eager call may fill that."""
    return not (recording.conditions or recording.edits_containers)
