"""Keep Python's garbage collector out of work that makes thousands of objects."""

import functools
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from compilefast.locks import ProcessLock

_lock = ProcessLock()
_pauses: set[object] = set()  # of all threads: the last to end turns the collector on again


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    _resume_after_forks()
    pause = object()
    try:
        with _lock():
            if _pauses or gc.isenabled():
                _pauses.add(pause)
                gc.disable()
        yield
    finally:
        with _lock():
            if _pauses == {pause}:
                # The new objects alone. Left to itself, the collector might sweep the whole process now,
                # and add half a second to a request that is late already.
                gc.collect(0)
                gc.enable()
            _pauses.discard(pause)


@functools.cache
def _resume_after_forks() -> None:
    """A child has none of the threads that would end their pauses."""

    def resume() -> None:
        if _pauses:
            _pauses.clear()
            gc.enable()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=resume)
