"""What happened to each call: the figures behind `stats` and `explain`."""

import logging
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from compilefast.errors import FallbackError
from compilefast.locks import ProcessLock

_RECORDINGS_SHOWN = 16


@dataclass(frozen=True)
class Stats:
    calls: int = 0
    fast_calls: int = 0
    compiles: int = 0
    captures: int = 0
    rewrites: dict[str, int] = field(default_factory=dict)  # pass name: matches, over all compiles
    fallbacks: dict[str, int] = field(default_factory=dict)  # reason: calls
    components: dict[str, "Stats"] = field(default_factory=dict, repr=False, compare=False)


class Recorded(NamedTuple):
    cause: str
    seconds: float


@dataclass(frozen=True)
class ComponentReport:
    name: str
    engine: str
    stats: Stats
    step_ops: dict[str, int] = field(default_factory=dict)  # op name: how often the latest step runs it
    recordings: tuple[Recorded, ...] = ()  # the latest
    notes: tuple[str, ...] = ()


class Counters:
    """One component's running totals."""

    def __init__(self, name: str, strict: bool) -> None:
        self.name = name
        self.strict = strict
        self.events: Counter[str] = Counter()
        self.rewrites: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()
        self.step_ops: dict[str, int] = {}
        self._recordings: deque[Recorded] = deque(maxlen=_RECORDINGS_SHOWN)
        self._notes: dict[str, str | None] = {}
        self._lock = ProcessLock()

    def count(self, event: str, times: int = 1) -> None:
        with self._lock():
            self.events[event] += times

    def count_compile(self, rewrites: dict[str, int], step_ops: dict[str, int]) -> None:
        with self._lock():
            self.events["compiles"] += 1
            self.rewrites.update(rewrites)
            self.step_ops = step_ops

    def log_recording(self, cause: str, seconds: float) -> None:
        with self._lock():
            self._recordings.append(Recorded(cause, seconds))
        log(logging.INFO, f"{self.name} was recorded in {seconds:.2f} s: {cause}")

    def note(self, topic: str, text: str | None, warn: bool = False) -> None:
        """The latest word on `topic`, for `explain`. It is logged when it changes."""
        with self._lock():
            is_new, self._notes[topic] = text != self._notes.get(topic), text
        if text and is_new:
            log(logging.WARNING if warn else logging.INFO, f"{self.name}: {text}")

    def refuse_if_strict(self, reason: str) -> None:
        if self.strict:
            raise FallbackError(f"{self.name} would fall back: {reason}")

    def count_fallback(self, reason: str, warn: bool = True) -> None:
        with self._lock():
            self.fallbacks[reason] += 1
            first = self.fallbacks[reason] == 1
        if first:
            log(logging.WARNING if warn else logging.INFO, f"{self.name} falls back: {reason}")

    def report(self, name: str, engine: str) -> ComponentReport:
        with self._lock():
            stats = Stats(**self.events, rewrites=dict(self.rewrites), fallbacks=dict(self.fallbacks))  # type: ignore[arg-type]
            notes = tuple(filter(None, self._notes.values()))
            return ComponentReport(name, engine, stats, dict(self.step_ops), tuple(self._recordings), notes)


def log(level: int, message: str) -> None:
    logging.getLogger("compilefast").log(level, "compilefast: %s", message)


def total(parts: Iterable[Stats]) -> Stats:
    parts = list(parts)
    rewrites: Counter[str] = Counter()
    fallbacks: Counter[str] = Counter()
    for part in parts:
        rewrites.update(part.rewrites)
        fallbacks.update(part.fallbacks)
    return Stats(
        calls=sum(part.calls for part in parts),
        fast_calls=sum(part.fast_calls for part in parts),
        compiles=sum(part.compiles for part in parts),
        captures=sum(part.captures for part in parts),
        rewrites=dict(rewrites),
        fallbacks=dict(fallbacks),
    )
