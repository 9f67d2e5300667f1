"""A worker process: it answers the runner's commands, one at a time, until it is killed."""

import contextlib
import ctypes
import importlib.metadata
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from compilefast.bench.errors import BadInput
from compilefast.bench.results import CRASHED, OK, OUT_OF_MEMORY, SERVING, SKIPPED
from compilefast.bench.variants import XFORMERS

_OUT_OF_MEMORY_SIGNS = ("out of memory", "alloc_failed", "can't allocate memory", "memoryerror")


def serve(connection: Connection) -> None:
    threading.Thread(target=_die_with_runner, daemon=True).start()
    session = None
    while True:
        command, arguments = connection.recv()
        try:
            if command == "load":
                session, answer = _load(**arguments), None
            else:
                answer = getattr(session, command)(**arguments)
        except Exception as error:
            traceback.print_exc()
            connection.send(_failure(error))
        else:
            connection.send((OK, answer))


def _die_with_runner() -> None:
    """Standard input closes however the runner ends. The process group holds Inductor's compilers too."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _load(soak_requests: int = 0, **arguments: Any) -> Any:
    if arguments["variant"].function == XFORMERS:
        _preload_cuda12_runtime()
    from compilefast.bench.worker.serving import ServingSession
    from compilefast.bench.worker.session import Session

    if arguments["workload"].kind == SERVING:
        return ServingSession(soak_requests=soak_requests, **arguments)
    return Session(**arguments)


def _preload_cuda12_runtime() -> None:
    """xformers links against it, and is imported by diffusers. Torch for CUDA 12 brings its own."""
    import torch  # noqa: F401  (first, so that it binds to the runtime that it was built for)

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        package = importlib.metadata.distribution("nvidia-cuda-runtime-cu12")
        ctypes.CDLL(str(package.locate_file("nvidia/cuda_runtime/lib/libcudart.so.12")))


def _failure(error: Exception) -> tuple[str, str]:
    if isinstance(error, BadInput):
        return SKIPPED, str(error)
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    short_of_memory = any(sign in cause.lower() for sign in _OUT_OF_MEMORY_SIGNS)
    return OUT_OF_MEMORY if short_of_memory else CRASHED, cause[:400]


if __name__ == "__main__":
    # Not passed on to children, or a crash would leave the runner waiting on their copy.
    os.set_inheritable(int(sys.argv[1]), False)
    serve(Connection(int(sys.argv[1])))
