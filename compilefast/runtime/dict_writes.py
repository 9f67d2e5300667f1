"""Tell that no dict of many was written to, without reading them.

Up to Python 3.11, each dict carries a version. From 3.12 on, Dynamo keeps those versions, for the dicts
that it was asked about, and draws them all from one counter. If that has stood still, so has every dict.
"""

import functools
import sys
import threading
from collections import OrderedDict
from typing import Any

from compilefast.torch_internals import dict_version

_SHARE_A_COUNTER = sys.version_info >= (3, 12)


class DictWrites:
    def __init__(self, dicts: list[dict[Any, Any]]) -> None:
        self._dicts = dicts
        self._counter = _shared_counter()
        if self._counter:
            list(map(dict_version, dicts))  # from now on, their writes count

    def stamp(self) -> object:
        """Equal to an earlier one only if nothing was written in between."""
        if self._counter:
            return self._counter.read()
        return object() if _SHARE_A_COUNTER else list(map(dict_version, self._dicts))


def write_may_be_missed(holder: dict[Any, Any]) -> bool:
    """`update` fills an empty dict without being counted, and an OrderedDict's order is kept elsewhere."""
    return bool(holder) if type(holder) is OrderedDict else not holder


class _Counter:
    """It is read by drawing a version, and so without the draws that were made here."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._probe = {"draws": 0}
        dict_version(self._probe)

    def read(self) -> int:
        with self._lock:
            self._probe["draws"] += 1
            return dict_version(self._probe) - self._probe["draws"]


@functools.cache
def _shared_counter() -> _Counter | None:
    """None unless it sees each kind of write. Python 3.13.0, for one, does not report attributes."""
    if not _SHARE_A_COUNTER:
        return None
    counter, owner = _Counter(), _Counter()
    dict_version(vars(owner))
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
