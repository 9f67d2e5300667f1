"""A quick check that many objects still refer to the same things.

A UNet with a LoRA is thousands of modules, and the check has to be shorter than a denoising step.
The garbage collector's own traversal lists their contents without an iterator for each.
"""

import ctypes
import gc
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain
from typing import Any

_BORDER = (object(),)  # shows an item that moves from one holder to the next
# Listing and releasing each touch every item, so a batch has to stay in the cache.
_HOLDERS_PER_BATCH = 256


class Identities:
    """Equal to another if both hold the very same objects. `==` on those would compare values."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = tuple(items)  # kept, so that no other object can take their addresses
        # A tuple ends in its items' addresses, and comparing those is ten times faster than `is` on each.
        start, size = id(self._items) + tuple.__basicsize__, len(self._items) * tuple.__itemsize__
        self._addresses = ctypes.string_at(start, size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identities) and self._addresses == other._addresses


class References:
    """Of a dict it watches the values, and of another object the class and the attribute dict."""

    def __init__(self, holders: list[Any]) -> None:
        # Most are empty tables of hooks, which a glance at their length settles.
        self._empty = [holder for holder in holders if _is_empty(holder)]
        holders = [holder for holder in holders if not _is_empty(holder)]
        starts = range(0, len(holders), _HOLDERS_PER_BATCH)
        self._batches = [_with_borders(holders[start : start + _HOLDERS_PER_BATCH]) for start in starts]
        self._contents = list(map(_contents_of, self._batches))

    def are_unchanged(self) -> bool:
        now = map(_contents_of, self._batches)
        return not any(self._empty) and all(map(Identities.__eq__, now, self._contents))


def _is_empty(holder: Any) -> bool:
    return type(holder) in (dict, OrderedDict, list, set) and not holder


def _contents_of(holders: tuple[Any, ...]) -> Identities:
    return Identities(gc.get_referents(*holders))


def _with_borders(holders: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(chain.from_iterable((holder, _BORDER) for holder in holders))
