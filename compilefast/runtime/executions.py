"""A runner's executions by program and weights, least recently used out first."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from compilefast.locks import ProcessLock
from compilefast.runtime.execution import Execution, lane_of
from compilefast.runtime.occasion import Occasion
from compilefast.runtime.program import Program
from compilefast.runtime.weights import Weights

_Key = tuple[Program, bytes, Hashable]


class _Entry(NamedTuple):
    lanes: dict[int, Execution]
    sentinel: Any  # a weak reference to the heaviest weight's memory


class Executions:
    """When weights leave the card, as an offloaded model's do, their graphs and derived weights go too."""

    def __init__(self, lock: ProcessLock) -> None:
        self._lock = lock
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()

    def __iter__(self) -> Iterator[Execution]:
        return (each for entry in list(self._entries.values()) for each in list(entry.lanes.values()))

    def find(self, program: Program, weights: Weights, occasion: Occasion) -> Execution | None:
        entry = self._entries.get((program, weights.addresses, occasion.owner))
        return entry.lanes.get(lane_of(occasion)) if entry else None

    def keep(self, execution: Execution, weights: Weights, occasion: Occasion, most: int) -> None:
        key = execution.program, weights.addresses, occasion.owner
        if key not in self._entries:
            self._entries[key] = _Entry({}, self._sentinel(key, weights))
        self._entries[key].lanes[lane_of(occasion)] = execution
        self._entries.move_to_end(key)
        if len(self._entries) > most:
            self._entries.popitem(last=False)

    def drop(self, is_unwanted: Callable[[Program], bool] = lambda _: True) -> None:
        for key in list(self._entries):
            if is_unwanted(key[0]):
                self._entries.pop(key, None)

    def _sentinel(self, key: _Key, weights: Weights) -> Any:
        if not weights.tensors:
            return None
        reference = weakref.ref(self)

        def forget(_: Any) -> None:
            # It may come in any thread, and must not wait for one that is running the module.
            if (executions := reference()) and (lock := executions._lock()).acquire(blocking=False):
                try:
                    executions._entries.pop(key, None)
                finally:
                    lock.release()

        return weakref.ref(max(weights.tensors, key=lambda weight: weight.nbytes).untyped_storage(), forget)
