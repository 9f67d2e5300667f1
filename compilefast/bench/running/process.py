"""The runner's handle on one worker: a process, or the ranks that torchrun starts.

Each rank calls the runner back on the loopback interface, and proves itself with a key from its environment.
Unlike an inherited pipe, that reaches through torchrun, and works on Windows.
"""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from pathlib import Path
from typing import Any

import psutil

from compilefast.bench import link
from compilefast.bench.results import CRASHED, OK, OUT_OF_MEMORY, TIMED_OUT

MODULE = "compilefast.bench.worker"
_EXIT_S = 10

Reply = tuple[str, Any]  # OK with the answer, or another status with its cause


class Worker:
    def __init__(self, log: Path, variables: dict[str, str], timeout_s: float, ranks: int = 1) -> None:
        self.command: str | None = None  # the one being worked on
        self.asked_at = 0.0
        self.pauses: list[tuple[float, float]] = []  # from and until, by the clock that all processes share
        self.timeout_s = timeout_s
        self._ranks, self._key = ranks, secrets.token_hex()
        self._door = socket.create_server((link.HOST, 0))
        self._connections: list[Connection] = []
        self._arguments: dict[str, Any] = {}
        self._replies: dict[Connection, tuple[int, Reply]] = {}  # each with its rank
        own = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        own["RANK"] = "0"  # unless torchrun gives it another
        own |= {link.PORT_VARIABLE: str(self._door.getsockname()[1]), link.KEY_VARIABLE: self._key}
        torchrun = f"-m torch.distributed.run --standalone --local-addr {link.HOST} --nproc-per-node {ranks}"
        with log.open("ab") as output:
            self.process = psutil.Popen(
                [sys.executable, *(torchrun.split() if ranks > 1 else ()), "-m", MODULE],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | own | variables,
                # Ctrl-C is for the runner alone. Each system heeds one of these two.
                process_group=0,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )

    @property
    def awaited(self) -> list[Any]:
        silent = [each for each in self._connections if each not in self._replies]
        return [self._door, *silent] if len(self._connections) < self._ranks else silent

    def ask(self, command: str, **arguments: Any) -> None:
        self.command, self._arguments, self.asked_at = command, arguments, time.monotonic()
        self._replies.clear()
        for connection in self._connections:
            self._send(connection)

    def reply(self) -> Reply | None:
        """The first failure of any rank, or rank 0's answer once all have one. None until then."""
        if (reply := self._outcome()) is not None:
            self.command = None
        return reply

    def call(self, command: str, **arguments: Any) -> Reply:
        self.ask(command, **arguments)
        while (reply := self.reply()) is None:
            wait_for_any([self])
        return reply

    def close(self) -> None:
        self.process.wait()
        self._door.close()
        for connection in self._connections:
            connection.close()

    def _outcome(self) -> Reply | None:
        ready: list[Any] = wait(self.awaited, timeout=0)
        for source in ready:
            if source is self._door:
                self._let_in()
                continue
            try:
                rank, (status, answer) = self._replies[source] = source.recv()
            except (EOFError, OSError):
                return self._death()
            if status != OK:
                return status, f"rank {rank}: {answer}" if self._ranks > 1 else answer
        if len(self._replies) == self._ranks:
            return dict(self._replies.values())[0]
        if not ready and self.process.poll() is not None:
            return self._death()
        if running_s(self, self.asked_at, time.monotonic()) > self.timeout_s:
            return TIMED_OUT, f"{self.command} took over {self.timeout_s:g} s; --timeout sets that limit"
        return None

    def _let_in(self) -> None:
        connection = Connection(self._door.accept()[0].detach())
        try:
            deliver_challenge(connection, self._key.encode())
            answer_challenge(connection, self._key.encode())
        except (AuthenticationError, EOFError, OSError):
            connection.close()
        else:
            self._connections.append(connection)
            self._send(connection)

    def _send(self, connection: Connection) -> None:
        with contextlib.suppress(ConnectionError):  # it has died, which `reply` will say
            connection.send((self.command, self._arguments))

    def _death(self) -> Reply:
        with contextlib.suppress(subprocess.TimeoutExpired):  # then it hangs on its way out
            self.process.communicate(timeout=_EXIT_S)
        code = self.process.returncode
        how = f"signal {signal.Signals(-code).name}" if code and code < 0 else f"exit code {code}"
        if how == "signal SIGKILL":
            return OUT_OF_MEMORY, f"killed during {self.command}, as the system does when memory runs out"
        who = "a rank died, and torchrun" if self._ranks > 1 else "the worker"
        return CRASHED, f"{who} ended with {how} during {self.command}"


def wait_for_any(workers: Collection[Worker]) -> None:
    """Sleep until one may have replied, but not so long that a time-out goes unnoticed."""
    sources = [source for worker in workers for source in worker.awaited]
    wait(sources, timeout=min([1.0, *(each.timeout_s for each in workers)]))


@contextlib.contextmanager
def paused(workers: Collection[Worker]) -> Iterator[None]:
    """They and their compilers stand still meanwhile."""
    stopped, begun = [], time.monotonic()
    try:
        pending = [worker.process for worker in workers]
        for each in pending:  # from the top down, so that none starts another unseen
            with contextlib.suppress(psutil.Error):
                each.suspend()
                stopped.append(each)
                pending += each.children()
        yield
        for worker in workers:
            worker.pauses.append((begun, time.monotonic()))
    finally:
        for each in stopped:
            with contextlib.suppress(psutil.Error):
                each.resume()


def running_s(worker: Worker, start: float, end: float) -> float:
    """The time between these two in which it was not paused."""
    return end - start - sum(max(0, min(end, until) - max(start, since)) for since, until in worker.pauses)


def stop(workers: list[Worker]) -> None:
    """Return once their memory is free."""
    killed = [each for worker in workers for each in link.kill_tree(worker.process)]
    for worker in workers:
        worker.close()
    deadline = time.monotonic() + _EXIT_S
    while any(map(_holds_memory, killed)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _holds_memory(process: psutil.Process) -> bool:
    """An orphan may stay a zombie for good, so `psutil.wait_procs` would not return."""
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
