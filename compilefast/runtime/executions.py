"""A runner's executions by program and weights, least recently used out first."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torch import nn

from compilefast.locks import ProcessLock
from compilefast.runtime.execution import Execution, lane_of
from compilefast.runtime.occasion import FRUGAL, Occasion
from compilefast.runtime.program import Program
from compilefast.runtime.weights import Weights


class Key(NamedTuple):
    program: Program
    owner: Hashable
    # Of the weights that it reads directly, so a merged LoRA's are not among them. None for one that keeps
    # nothing, and so serves weights wherever they are.
    addresses: bytes | None


class _Entry(NamedTuple):
    lanes: dict[int, Execution]
    sentinel: Any  # a weak reference to the heaviest parameter's memory


class Executions:
    """When weights leave the card, as an offloaded model's do, their graphs and derived weights go too."""

    def __init__(self, lock: ProcessLock) -> None:
        self.on_departure: dict[Hashable, weakref.WeakMethod[Callable[[], None]]] = {}  # by owner
        self.have_seen_weights_leave = False
        self._lock = lock
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()

    def __iter__(self) -> Iterator[Execution]:
        return (each for entry in list(self._entries.values()) for each in list(entry.lanes.values()))

    def find(self, program: Program, weights: Weights, occasion: Occasion) -> Execution | None:
        entry = self._entries.get(_key(program, weights, occasion))
        return entry.lanes.get(lane_of(occasion)) if entry else None

    def keep(self, execution: Execution, weights: Weights, occasion: Occasion, most: int) -> None:
        key = _key(execution.program, weights, occasion)
        if key not in self._entries:
            is_bound = key.addresses is not None and weights.tensors
            self._entries[key] = _Entry({}, self._sentinel(key, weights) if is_bound else None)
        self._entries[key].lanes[lane_of(occasion)] = execution
        self._entries.move_to_end(key)
        if len(self._entries) > most:
            self._entries.popitem(last=False)

    def drop(self, is_unwanted: Callable[[Key], bool] = lambda _: True) -> None:
        for key in filter(is_unwanted, list(self._entries)):
            self._entries.pop(key, None)

    def _sentinel(self, key: Key, weights: Weights) -> Any:
        reference = weakref.ref(self)

        def forget(_: Any) -> None:
            # It may come in any thread, and must not wait for one that is running the module.
            if (executions := reference()) and (lock := executions._lock()).acquire(blocking=False):
                try:
                    executions._entries.pop(key, None)
                    executions.have_seen_weights_leave = True
                    if tell := executions.on_departure.get(key.owner, lambda: None)():
                        tell()
                finally:
                    lock.release()

        # A move gives a parameter new memory. A buffer is replaced, and the guard still holds the old one.
        heaviest = max(weights.tensors, key=lambda weight: (isinstance(weight, nn.Parameter), weight.nbytes))
        return weakref.ref(heaviest.untyped_storage(), forget)


def _key(program: Program, weights: Weights, occasion: Occasion) -> Key:
    addresses = None if occasion.terms is FRUGAL else weights.addresses_of(program.stages.read_directly)
    return Key(program, occasion.owner, addresses)
