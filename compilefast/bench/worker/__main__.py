"""A worker process: it answers the runner's commands, one at a time, until it is killed."""

import contextlib
import ctypes
import importlib.metadata
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from compilefast.bench.errors import BadInput, Unavailable
from compilefast.bench.results import CANNOT_RUN, CRASHED, OK, OUT_OF_MEMORY, SERVING, SKIPPED
from compilefast.bench.variants import XFORMERS

_OUT_OF_MEMORY_SIGNS = ("out of memory", "alloc_failed", "can't allocate memory", "memoryerror")


def serve(load: Callable[..., Any]) -> None:
    """`load` answers the first command, with the session whose methods answer the others."""
    # Not passed on to children, or a crash would leave the runner waiting on their copy.
    os.set_inheritable(int(sys.argv[1]), False)
    connection = Connection(int(sys.argv[1]))
    threading.Thread(target=_die_with_runner, daemon=True).start()
    session = None
    while True:
        command, arguments = connection.recv()
        try:
            if command == "load":
                session, answer = load(**arguments), None
            else:
                answer = getattr(session, command)(**arguments)
        except Exception as error:
            traceback.print_exc()
            connection.send(failure_of(error))
        else:
            connection.send((OK, answer))


def _die_with_runner() -> None:
    """Standard input closes however the runner ends. The process group holds Inductor's compilers too."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def load_session(**arguments: Any) -> Any:
    if arguments["variant"].function == XFORMERS:
        _preload_cuda12_runtime()
    from compilefast.bench.worker.serving import ServingSession
    from compilefast.bench.worker.session import Session

    # diffusers imports lazily. This is the moment for it, as the worker holds no GPU memory yet.
    importlib.import_module("diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion")
    return (ServingSession if arguments["workload"].kind == SERVING else Session)(**arguments)


def _preload_cuda12_runtime() -> None:
    """xformers links against it, and is imported by diffusers. Torch for CUDA 12 brings its own."""
    import torch  # noqa: F401  (first, so that it binds to the runtime that it was built for)

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        package = importlib.metadata.distribution("nvidia-cuda-runtime-cu12")
        ctypes.CDLL(str(package.locate_file("nvidia/cuda_runtime/lib/libcudart.so.12")))


def failure_of(error: Exception) -> tuple[str, str]:
    if isinstance(error, BadInput):
        return SKIPPED if isinstance(error, Unavailable) else CANNOT_RUN, str(error)
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    short_of_memory = any(sign in cause.lower() for sign in _OUT_OF_MEMORY_SIGNS)
    return OUT_OF_MEMORY if short_of_memory else CRASHED, cause[:400]


if __name__ == "__main__":
    serve(load_session)
