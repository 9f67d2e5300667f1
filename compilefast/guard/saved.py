"""The contents of some dicts, lists and sets as they were, to be put back for a while or for good."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

_ABSENT = object()
_ALL = object()  # the key for all of a list or set


class Change(NamedTuple):
    holder: Any
    key: Any
    old: Any
    new: Any


class Saved:
    def __init__(self, holders: Iterable[Any]) -> None:
        self._copies: list[tuple[Any, Any]] = [
            (holder, dict(holder) if isinstance(holder, dict) else list(holder))
            for holder in holders
            if isinstance(holder, dict | list | set)
        ]

    def changes(self) -> list[Change]:
        found = []
        for holder, old in self._copies:
            if isinstance(old, dict):
                entries = (
                    (key, old.get(key, _ABSENT), holder.get(key, _ABSENT)) for key in {**old, **holder}
                )
                found += [Change(holder, key, was, now) for key, was, now in entries if was is not now]
            elif len(old) != len(holder) or not all(map(operator.is_, old, holder)):
                found.append(Change(holder, _ALL, old, list(holder)))
        return found


def undo(changes: list[Change]) -> None:
    for change in changes:
        _put(change, change.old)


def redo(changes: list[Change]) -> None:
    for change in changes:
        _put(change, change.new)


def _put(change: Change, value: Any) -> None:
    holder = change.holder
    if change.key is _ALL:
        holder.clear()
        (holder.extend if isinstance(holder, list) else holder.update)(value)
    elif value is _ABSENT:
        holder.pop(change.key, None)
    else:
        holder[change.key] = value
