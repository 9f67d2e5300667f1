"""The guard's shortcuts through CPython's insides. `plain.py` has the same two classes without them.

Up to Python 3.11, each dict carries a version. From 3.12 on, Dynamo keeps those versions, for the dicts
that it was asked about, and draws them all from one counter. If that has stood still, so has every dict.
Otherwise their own versions tell, as when a model's regions write to each other's at every step.
"""

import ctypes
import functools
import sys
import sysconfig
from typing import Any

import torch

from compilefast.locks import ProcessLock

_SHARE_A_COUNTER = sys.version_info >= (3, 12)


def is_known() -> bool:
    """Whether this is an interpreter whose objects are laid out as this file assumes."""
    is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
    return sys.implementation.name == "cpython" and sys.version_info < (3, 15) and not is_free_threaded


class Addresses:
    """A tuple ends in its items' addresses, and comparing those is ten times faster than `is` on each."""

    def __init__(self, items: tuple[Any, ...]) -> None:
        self.value = ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


class DictWrites:
    def __init__(self, dicts: list[dict[Any, Any]]) -> None:
        self._dicts = dicts
        self._counter = _shared_counter()
        self._reading: int | None = None
        self._seen = _versions(dicts) if self._counter else []  # from now on, their writes count
        self._stamp = object()

    def stamp(self) -> object:
        """Equal to an earlier one only if nothing was written in between."""
        if not self._counter:
            return object() if _SHARE_A_COUNTER else _versions(self._dicts)
        if (reading := self._counter.read()) != self._reading:
            if (versions := _versions(self._dicts)) != self._seen:
                self._seen, self._stamp = versions, object()
            self._reading = reading
        return self._stamp


def _versions(dicts: list[dict[Any, Any]]) -> list[int]:
    return list(map(torch._C._dynamo.guards.dict_version, dicts))


class _Counter:
    """It is read by drawing a version, and so without the draws that were made here."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._probe = {"draws": 0}
        _versions([self._probe])

    def read(self) -> int:
        with self._lock():
            self._probe["draws"] += 1
            return _versions([self._probe])[0] - self._probe["draws"]


@functools.cache
def _shared_counter() -> _Counter | None:
    """None unless it sees each kind of write. Python 3.13.0, for one, does not report attributes."""
    if not _SHARE_A_COUNTER:
        return None
    counter, owner = _Counter(), _Counter()
    _versions([vars(owner)])
    readings = [counter.read()]
    for write in (
        lambda: setattr(owner, "name", 1),
        lambda: setattr(owner, "name", 2),
        lambda: vars(owner).update(name=3),
        lambda: delattr(owner, "name"),
        lambda: vars(owner).clear(),
    ):
        write()
        readings.append(counter.read())
    return counter if len(set(readings)) == len(readings) else None
