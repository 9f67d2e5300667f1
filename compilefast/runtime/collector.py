"""Keep Python's garbage collector out of work that makes thousands of objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # The new objects alone. Left to itself, the collector might sweep the whole process now, and
            # add half a second to a request that is late already.
            gc.collect(0)
            gc.enable()
