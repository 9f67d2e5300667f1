"""What a helper process runs. It imports Triton, but not torch, and never touches the GPU."""

import os
import pickle
import queue
import shutil
import sys
import tempfile
import threading
from types import SimpleNamespace
from typing import Any, NamedTuple

from compilefast.errors import reason_of
from compilefast.ops import toolchain

_ORPHAN_SECONDS = 60  # A fork of its parent may keep the pipe open after the parent has gone.


class Cache(NamedTuple):
    """Where compiled kernels lie, and which card they are for."""

    folder: str
    architecture: int


class _WithoutTorch:
    """Triton's first compilation imports torch if it can, which takes seconds, only to know its tensors."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> None:
        if name == "torch":
            raise ModuleNotFoundError("a helper does without torch", name=name)


def serve() -> None:
    """Answer each (cache, packed variant) on the standard input with None, or with why it failed."""
    sys.meta_path.insert(0, _WithoutTorch())
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # compilers print
    scratch = tempfile.tempdir = tempfile.mkdtemp(prefix="compilefast-")
    requests: queue.SimpleQueue[tuple[Cache, bytes]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, scratch), daemon=True).start()
    try:
        toolchain.hash_triton()
        while True:
            pickle.dump(_why_not_compiled(*requests.get(timeout=_ORPHAN_SECONDS)), replies)
            replies.flush()
    finally:
        _leave(scratch)


def _listen(requests: "queue.SimpleQueue[tuple[Cache, bytes]]", scratch: str) -> None:
    """The input ends when the parent does, however that goes, and then nothing is worth finishing."""
    try:
        while request := pickle.load(sys.stdin.buffer):
            requests.put(request)
    finally:
        _leave(scratch)


def _leave(scratch: str) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _why_not_compiled(cache: Cache, packed: bytes) -> str | None:
    try:
        _aim_at(cache)
        _build_launcher(pickle.loads(packed).compile())
    except Exception as error:  # The parent compiles it again, and meets the error itself.
        return reason_of(error)
    return None


def _aim_at(cache: Cache) -> None:
    from triton.backends.compiler import GPUTarget

    toolchain.triton.knobs.cache.dir = cache.folder
    toolchain.triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", cache.architecture, 32),
        )
    )


def _build_launcher(compiled: Any) -> None:
    """Triton 3.6 runs the C compiler for each signature. Later releases have one launcher for all."""
    from triton.backends.nvidia import driver

    if hasattr(driver, "make_launcher"):
        driver.CudaLauncher(compiled.src, compiled.metadata)
