"""What Triton's disk cache holds, by empty files within it: Triton itself tells only by compiling.

It is a hint. A wrong entry costs a compilation in this process, and a missing one a helper's look.
"""

import contextlib
from pathlib import Path

from compilefast.ops import toolchain
from compilefast.ops.compilers.helper import Cache


def has(cache: Cache, name: str) -> bool:
    try:
        return _entry(cache, name).exists()
    except OSError:
        return False


def add(cache: Cache, name: str) -> None:
    entry = _entry(cache, name)
    with contextlib.suppress(OSError):  # a cache that is filled may be read-only
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.touch()


def _entry(cache: Cache, name: str) -> Path:
    return Path(cache.folder, f"compilefast-{toolchain.RELEASE}-sm{cache.architecture}", name)
