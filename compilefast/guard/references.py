"""A quick check that many objects still refer to the same things.

A UNet with a LoRA is thousands of modules, and the check has to be shorter than a denoising step.
Most of it is dicts, which are read only after a write. The garbage collector's own traversal lists
the contents of the rest without an iterator for each.
"""

import functools
import gc
import operator
import sys
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain, compress, count, starmap
from types import MappingProxyType
from typing import Any

from compilefast.guard import interpreter, plain
from compilefast.runtime.scales import rounded

_BORDER = (object(),)  # shows an item that moves from one holder to the next
_BORDER_OF_DICTS = {None: _BORDER}
# From 3.13 on, an object may keep its dict's values within itself. The traversal then finds them there, and
# not in the dict, until the dict outgrows that room. So both are read in the ordinary way.
_VALUES_MAY_BE_INLINE = sys.version_info >= (3, 13)
# Listing and releasing each touch every item, so a batch has to stay in the cache.
_HOLDERS_PER_BATCH = 256

Adopted = dict[tuple[int, int], list[list[str]]]  # by place: the list that is there now, and a copy


@functools.cache
def shortcuts() -> Any:
    return interpreter if interpreter.is_known() else plain


class Identities:
    """A sequence of objects. `==` on those would compare values."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = tuple(items)  # kept, so that no other object can take their addresses
        self._addresses = shortcuts().Addresses(self._items).value

    def are_still(self, items: Iterable[Any], adopted: Adopted | None = None) -> bool:
        """Whether these are the very same objects. A float may have given way to an equal one.

        So may a list of names, as in choosing the same LoRAs again, if the caller goes on to watch it.
        """
        now = Identities(items)
        if now._addresses == self._addresses:
            return True
        if len(now._items) != len(self._items):
            return False
        for index in compress(count(), map(operator.is_not, self._items, now._items)):
            old, new = self._items[index], now._items[index]
            if adopted is not None and _are_names(old) and _are_names(new) and old == new:
                adopted.setdefault((id(self), index), [old, list(old)])[0] = new
            elif not (type(old) is type(new) is float and rounded(old) == rounded(new)):
                return False
        self._items, self._addresses = now._items, now._addresses
        return True


def _are_names(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) == {str}


class References:
    """Of a container it watches the contents, and of another object the class and the attribute dict."""

    def __init__(self, holders: list[Any], are_often_written: bool = False) -> None:
        """Writes to such dicts are not counted, since each would send all other checks to their versions."""
        dicts, others = [], []
        for holder in holders:
            kind = type(holder)
            if kind is MappingProxyType:
                dicts.append(dict_behind(holder))
            elif kind in (dict, OrderedDict) and not (are_often_written or _write_may_be_missed(holder)):
                dicts.append(holder)
            else:
                others.append(holder)
        self._writes = shortcuts().DictWrites(dicts)
        self._checked_at = self._writes.stamp()
        self._dicts, self._others = _Contents(dicts), _Contents(others)
        self._adopted: Adopted = {}

    def are_unchanged(self) -> bool:
        stamp = self._writes.stamp()
        if stamp != self._checked_at:
            if not self._dicts.are_unchanged(self._adopted):
                return False
            self._checked_at = stamp
        return self._others.are_unchanged(self._adopted) and all(starmap(operator.eq, self._adopted.values()))


def dict_behind(table: Any) -> dict[Any, Any]:
    """A class shows its attributes through a proxy."""
    return gc.get_referents(table)[0] if type(table) is MappingProxyType else table


def _write_may_be_missed(holder: dict[Any, Any]) -> bool:
    """`update` fills an empty dict without being counted, and an OrderedDict's order is kept elsewhere."""
    return bool(holder) if type(holder) is OrderedDict else not holder


class _Contents:
    def __init__(self, holders: list[Any]) -> None:
        # Most are empty tables, which a glance at their length settles.
        self._empty: list[Any] = []
        filled: list[Any] = []
        for holder in holders:
            is_empty = type(holder) in (dict, OrderedDict, list, set) and not holder
            (self._empty if is_empty else filled).append(holder)
        starts = range(0, len(filled), _HOLDERS_PER_BATCH)
        self._batches = [_Batch(filled[start : start + _HOLDERS_PER_BATCH]) for start in starts]

    def are_unchanged(self, adopted: Adopted) -> bool:
        return not any(self._empty) and all(batch.is_unchanged(adopted) for batch in self._batches)


class _Batch:
    def __init__(self, holders: list[Any]) -> None:
        self._dicts = [holder for holder in holders if isinstance(holder, dict)]
        self._read_dicts: list[dict[Any, Any]] = []
        self._read_objects: list[Any] = []
        self._traversed: list[Any] = []
        for holder in holders:
            if _VALUES_MAY_BE_INLINE and type(holder) is dict:
                self._read_dicts += holder, _BORDER_OF_DICTS
            elif _VALUES_MAY_BE_INLINE and _has_only_its_dict(type(holder)):
                self._read_objects.append(holder)
            else:
                self._traversed += holder, _BORDER
        self._contents = Identities(self._list())

    def is_unchanged(self, adopted: Adopted) -> bool:
        return self._contents.are_still(self._list(), adopted)

    def _list(self) -> list[Any]:
        contents = gc.get_referents(*self._traversed)
        contents += chain.from_iterable(self._dicts)  # the traversal passes over keys that are strings
        contents += chain.from_iterable(map(dict.values, self._read_dicts))
        contents += map(type, self._read_objects)
        contents += map(vars, self._read_objects)
        return contents


def _has_only_its_dict(kind: type) -> bool:
    return bool(kind.__dictoffset__) and kind.__basicsize__ == object.__basicsize__
