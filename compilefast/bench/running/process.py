"""The runner's handle on one worker process."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from compilefast.bench.results import CRASHED, OUT_OF_MEMORY, TIMED_OUT

MODULE = "compilefast.bench.worker"

Reply = tuple[str, Any]  # OK with the answer, or another status with its cause


class Worker:
    def __init__(self, log: Path, variables: dict[str, str], timeout_s: float) -> None:
        self.command: str | None = None  # the one being worked on
        self.asked_at = 0.0
        self.timeout_s = timeout_s
        self.connection, theirs = multiprocessing.Pipe()
        with theirs, log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-m", MODULE, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables,
            )

    def ask(self, command: str, **arguments: Any) -> None:
        self.command, self.asked_at = command, time.monotonic()
        with contextlib.suppress(ConnectionError):  # it has died, which `reply` will say
            self.connection.send((command, arguments))

    def reply(self) -> Reply | None:
        """The outcome of the command, or None while it is being worked on."""
        reply: Reply
        if self.connection.poll():
            try:
                reply = self.connection.recv()
            except (EOFError, OSError):
                reply = self._death()
        elif self.process.poll() is not None:
            reply = self._death()
        elif time.monotonic() - self.asked_at > self.timeout_s:
            reply = TIMED_OUT, f"{self.command} took over {self.timeout_s:g} s; --timeout sets that limit"
        else:
            return None
        self.command = None
        return reply

    def call(self, command: str, **arguments: Any) -> Reply:
        self.ask(command, **arguments)
        while (reply := self.reply()) is None:
            wait_for_any([self])
        return reply

    def _death(self) -> Reply:
        with contextlib.suppress(subprocess.TimeoutExpired):  # then it hangs on its way out
            self.process.wait(timeout=10)
        code = self.process.returncode
        if code == -signal.SIGKILL:
            return OUT_OF_MEMORY, f"killed during {self.command}, as the system does when memory runs out"
        how = f"signal {signal.Signals(-code).name}" if code and code < 0 else f"exit code {code}"
        return CRASHED, f"the worker ended with {how} during {self.command}"


def wait_for_any(workers: Collection[Worker]) -> None:
    """Sleep until one may have replied, but not so long that a time-out goes unnoticed."""
    wait([each.connection for each in workers], timeout=min([1.0, *(each.timeout_s for each in workers)]))


def stop(workers: list[Worker]) -> None:
    """Return once their memory is free."""
    for worker in workers:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # nothing is left of its group
            os.killpg(worker.process.pid, signal.SIGKILL)
    for worker in workers:
        worker.process.communicate()
        worker.connection.close()
