"""A worker process: it answers the runner's commands, one at a time, until it is killed."""

import contextlib
import ctypes
import importlib.metadata
import os
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from queue import SimpleQueue
from typing import Any

import psutil

from compilefast.bench import link
from compilefast.bench.errors import BadInput, Unavailable
from compilefast.bench.results import CANNOT_RUN, CRASHED, OK, OUT_OF_MEMORY, SERVING, SKIPPED
from compilefast.bench.variants import XFORMERS

_OUT_OF_MEMORY_SIGNS = ("out of memory", "alloc_failed", "can't allocate memory", "memoryerror")


def serve(load: Callable[..., Any]) -> None:
    """`load` answers the first command, with the session whose methods answer the others."""
    address = link.HOST, int(os.environ.pop(link.PORT_VARIABLE))
    connection = Client(address, authkey=os.environ.pop(link.KEY_VARIABLE).encode())
    commands: SimpleQueue[tuple[str, dict[str, Any]]] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()
    session, rank = None, int(os.environ.get("RANK", 0))
    while True:
        command, arguments = commands.get()
        try:
            if command == "load":
                session, answer = load(**arguments), None
            else:
                answer = getattr(session, command)(**arguments)
        except Exception as error:
            traceback.print_exc()
            connection.send((rank, failure_of(error)))
        else:
            connection.send((rank, (OK, None if rank else answer)))


def _listen(connection: Connection, commands: SimpleQueue[Any]) -> None:
    """The connection closes however the runner ends, and then this worker ends too, even in a command."""
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                commands.put(connection.recv())
    finally:
        link.kill_tree(psutil.Process())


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
