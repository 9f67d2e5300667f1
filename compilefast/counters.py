"""What happened to each call: the figures behind `stats` and `explain`."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from compilefast.errors import FallbackError


@dataclass(frozen=True)
class Stats:
    calls: int = 0
    fast_calls: int = 0
    compiles: int = 0
    captures: int = 0
    rewrites: dict[str, int] = field(default_factory=dict)  # pass name: matches, over all compiles
    fallbacks: dict[str, int] = field(default_factory=dict)  # reason: calls


@dataclass(frozen=True)
class ComponentReport:
    name: str
    engine: str
    stats: Stats
    step_ops: dict[str, int]  # op name: how often the latest program runs it at each step


class Counters:
    """One component's running totals."""

    def __init__(self, name: str, strict: bool) -> None:
        self.name = name
        self.strict = strict
        self.events: Counter[str] = Counter()
        self.rewrites: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()
        self.step_ops: dict[str, int] = {}
        self._lock = threading.Lock()

    def count(self, event: str, times: int = 1) -> None:
        with self._lock:
            self.events[event] += times

    def count_compile(self, rewrites: dict[str, int], step_ops: dict[str, int]) -> None:
        with self._lock:
            self.events["compiles"] += 1
            self.rewrites.update(rewrites)
            self.step_ops = step_ops

    def refuse_if_strict(self, reason: str) -> None:
        if self.strict:
            raise FallbackError(f"{self.name} would fall back: {reason}")

    def count_fallback(self, reason: str) -> None:
        self.refuse_if_strict(reason)
        with self._lock:
            self.fallbacks[reason] += 1
            first = self.fallbacks[reason] == 1
        if first:
            logging.getLogger("compilefast").warning("compilefast: %s falls back: %s", self.name, reason)

    def stats(self) -> Stats:
        with self._lock:
            return Stats(**self.events, rewrites=dict(self.rewrites), fallbacks=dict(self.fallbacks))


def total(parts: Iterable[Stats]) -> Stats:
    parts = list(parts)
    return Stats(
        calls=sum(part.calls for part in parts),
        fast_calls=sum(part.fast_calls for part in parts),
        compiles=sum(part.compiles for part in parts),
        captures=sum(part.captures for part in parts),
        rewrites=dict(sum((Counter(part.rewrites) for part in parts), Counter())),
        fallbacks=dict(sum((Counter(part.fallbacks) for part in parts), Counter())),
    )
