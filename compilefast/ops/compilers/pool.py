"""This process's helpers. They start when there is much to compile, and leave soon after it is done."""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compilefast.counters import log
from compilefast.errors import is_ours, reason_of
from compilefast.ops.compilers import helper, ledger
from compilefast.ops.compilers.cores import usable_cores
from compilefast.ops.compilers.helper import Cache
from compilefast.ops.compilers.variant import Variant

MOST_HELPERS = 12  # With more, the slowest kernel alone sets the time.
FEWEST_CORES = 4  # With fewer, threads keep them as busy.
IDLE_SECONDS = 5.0
PATIENCE_SECONDS = 60.0  # for a helper that neither answers nor ends

# Not `multiprocessing`, which forks or else imports the user's main module again.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {helper.__name__} import serve; serve()"

Key = tuple[Cache, str]


@dataclass(eq=False)
class _Job:
    packed: bytes
    rank: tuple[int, int]  # the highest goes first
    is_taken: bool = False
    is_over: threading.Event = field(default_factory=threading.Event)


def size() -> int:
    """In a frozen or embedded Python, `sys.executable` would start the application again."""
    is_python = Path(sys.executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")
    cores = usable_cores()
    return min(MOST_HELPERS, cores) if is_python and cores >= FEWEST_CORES else 0


class Pool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: dict[Key, _Job] = {}  # that wait or run
        self._helpers = 0
        self._is_broken = False

    @property
    def is_running(self) -> bool:
        return self._helpers > 0 and not self._is_broken

    def start(self, helpers: int) -> None:
        """Have so many, as far as the cores allow."""
        with self._changed:
            while not self._is_broken and self._helpers < min(helpers, size()):
                try:
                    threading.Thread(target=self._keep_helper, name="compilefast helper", daemon=True).start()
                except RuntimeError:  # the system has no more threads
                    return
                self._helpers += 1

    def offer(self, cache: Cache, variants: Iterable[Variant], urgency: int = 0) -> None:
        """Of those that are as urgent, the longest source goes first, since it is likely to take longest."""
        with self._changed:  # throughout, or idle helpers would take the first that come
            for variant in variants:
                key = cache, variant.name
                if self.is_running and not ledger.has(*key):
                    job = self._jobs[key] = self._jobs.get(key) or _Job(variant.packed(), (0, 0))
                    job.rank = max(job.rank, (urgency, len(job.packed)))
                    self._changed.notify()

    def withdraw(self, cache: Cache, variant: Variant) -> None:
        """Unless a helper has begun it."""
        with self._changed:
            if (job := self._jobs.get((cache, variant.name))) and not job.is_taken:
                self._end((cache, variant.name))

    def wait_for(self, cache: Cache, variant: Variant) -> None:
        """Afterwards it is in the cache, or left to the caller."""
        job = self._jobs.get((cache, variant.name))
        if job and not job.is_over.wait(PATIENCE_SECONDS):
            self._give_up("one does not answer")

    def _keep_helper(self) -> None:
        try:
            with _spawn() as process:
                try:
                    while taken := self._take():
                        self._run(process, *taken)
                finally:
                    with contextlib.suppress(OSError):
                        _send(process, None)  # a fork of this process may hold the pipe too
        except Exception as error:
            self._give_up(reason_of(error))
            if not is_ours(error):
                raise

    def _take(self) -> tuple[Key, _Job] | None:
        def waiting() -> list[tuple[Key, _Job]]:
            return [(key, job) for key, job in self._jobs.items() if not job.is_taken]

        with self._changed:
            if not self._changed.wait_for(waiting, IDLE_SECONDS):
                self._helpers -= 1
                return None
            key, job = max(waiting(), key=lambda item: item[1].rank)
            job.is_taken = True
            return key, job

    def _run(self, process: Any, key: Key, job: _Job) -> None:
        cache, name = key
        _send(process, (cache, job.packed))
        if failure := pickle.load(process.stdout):
            log(logging.DEBUG, f"a helper process could not compile {name} ({failure})")
        else:
            ledger.add(cache, name)
        with self._changed:
            self._end(key)

    def _end(self, key: Key) -> None:
        if job := self._jobs.pop(key, None):
            job.is_over.set()

    def _give_up(self, reason: str) -> None:
        with self._changed:
            was_broken, self._is_broken = self._is_broken, True
            for key in list(self._jobs):
                self._end(key)
        if not was_broken:
            log(logging.INFO, f"kernels are compiled without helper processes ({reason})")


_pools: dict[int, Pool] = {}


def current() -> Pool:
    """A forked child has none of its parent's threads, and so a pool of its own."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), Pool())


def _spawn() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *(entry for entry in sys.path if isinstance(entry, str))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def _send(process: Any, request: Any) -> None:
    pickle.dump(request, process.stdin)
    process.stdin.flush()
