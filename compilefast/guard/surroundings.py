"""The globals and class attributes that the watched calls' code names.

Replacing a library's function, or flipping one of its switches, changes no module. It changes one of these.
"""

import functools
import operator
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping
from types import CodeType, ModuleType
from typing import Any

from compilefast.guard.references import Identities, dict_behind, shortcuts
from compilefast.guard.trust import LIBRARIES
from compilefast.guard.values import Held, key_of

_LARGEST_REGISTRY = 256
_ABSENT = object()


class Surroundings:
    def __init__(self) -> None:
        self._known: set[tuple[int, Any]] = set()
        self._tables: list[Mapping[Any, Any]] = []
        self._names: list[Any] = []
        self._first: list[Any] = []  # what each name stood for when it was met
        self._latest = Identities(())
        self._writes = shortcuts().DictWrites([])
        self._checked_at: object = None
        self.latest_changes: tuple[Hashable, ...] = ()

    def changes(self) -> tuple[Hashable, ...]:
        """(name, place, value) for each that is not as it was met, so meeting more names alters no key."""
        if (stamp := self._writes.stamp()) == self._checked_at:
            return self.latest_changes
        try:
            values = list(map(operator.getitem, self._tables, self._names))
        except KeyError:
            values = [table.get(name, _ABSENT) for table, name in zip(self._tables, self._names, strict=True)]
        if not self._latest.are_still(values):
            self._latest = Identities(values)
            self.latest_changes = tuple(
                (str(self._names[place]), place, _key(value))
                for place, (first, value) in enumerate(zip(self._first, values, strict=True))
                if value is not first and _key(value) != _key(first)
            )
        self._checked_at = stamp
        return self.latest_changes

    def add(self, code_that_ran: Collection[tuple[CodeType, dict[str, Any]]]) -> None:
        # A class is named in one function and its attributes in another, as `cls.name`.
        all_names = {name for code, _ in code_that_ran for name in code.co_names}
        opened: set[int] = set()
        for code, namespace in code_that_ran:
            pending = self._bind(namespace, namespace, code.co_names)
            modules = {id(namespace)}
            while pending:
                value = pending.pop()
                if isinstance(value, ModuleType):
                    if _is_from_library(value.__name__) and id(vars(value)) not in modules:
                        modules.add(id(vars(value)))
                        pending += self._bind(vars(value), vars(value), code.co_names)
                elif id(value) not in opened:
                    opened.add(id(value))
                    pending += self._open(value, all_names)
        dicts = {id(each): each for each in map(dict_behind, self._tables)}
        self._writes, self._checked_at = shortcuts().DictWrites(list(dicts.values())), None

    def _open(self, value: Any, names: set[str]) -> list[Any]:
        if type(value) is dict:  # a registry, such as that of attention functions
            is_registry = len(value) <= _LARGEST_REGISTRY and value is not sys.modules
            return self._bind(value, value, [key for key in value if is_registry and callable(value[key])])
        if isinstance(value, functools.partial):
            return [value.func, *self._bind(value, value.keywords, list(value.keywords))]
        kind = value if isinstance(value, type) else type(value)
        if not _is_from_library(kind.__module__) or not hasattr(value, "__dict__"):
            return []
        attributes = vars(value)
        found = self._bind(
            value, attributes, [name for name in names & attributes.keys() if name[:2] != "__"]
        )
        return [*found, *kind.__mro__[:-1]]

    def _bind(self, owner: Any, table: Mapping[Any, Any], names: Iterable[Any]) -> list[Any]:
        """Watch those of `names` that `table` has, and return their values."""
        found = {name: table[name] for name in names if name in table}
        for name, value in found.items():
            if (id(owner), name) not in self._known:
                self._known.add((id(owner), name))
                self._tables.append(table)
                self._names.append(name)
                self._first.append(value)
        return list(found.values())


def _is_from_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in LIBRARIES


def _key(value: Any) -> Hashable:
    return key_of(value) or Held(value)
