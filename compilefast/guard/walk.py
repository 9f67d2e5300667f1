"""Describe all the state that a module's code can reach from it, one row for each object."""

import functools
import gc
import logging
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compilefast.guard.references import rounded
from compilefast.guard.trust import is_trusted, is_trusted_builtin
from compilefast.guard.values import ARRAYS, key_of
from compilefast.runtime.weights import is_plain_tensor
from compilefast.torch_internals import (
    CALL_SLOT,
    MODULE_CONTENTS,
    MODULE_HOOKS,
    is_torch_compiled,
    registry_entries,
)

OWN_ATTRIBUTE = "_compilefast"  # the prefix of what this package keeps on a module
_hooks_of = operator.itemgetter(*MODULE_HOOKS)
_EXACT_VALUES = frozenset((type(None), bool, int, str))
_NEVER_READ = (types.ModuleType, types.BuiltinFunctionType, logging.Logger)


class Row(NamedTuple):
    parent: int  # the row that led here first
    name: Any  # and what this object is called there
    names: tuple[Any, ...]
    values: list[Any]  # another object stands as (its row,)


def path_to(rows: list[Row], index: int, *more: Any) -> str:
    names = list(more)
    while index > 0:
        index, name = rows[index][:2]
        names.insert(0, name)
    return ".".join(str(name) for name in names if name not in MODULE_CONTENTS) or "the module itself"


def first_difference(before: list[Row], after: list[Row]) -> str | None:
    """The path of an attribute that differs, as near to the root as there is one."""
    for index, (old, new) in enumerate(zip(before, after, strict=False)):
        if old.names != new.names:
            added = [name for name in (*new.names, *old.names) if (name in old.names) != (name in new.names)]
            return path_to(after, index, *added[:1])
        for name, was, now in zip(new.names, old.values, new.values, strict=True):
            if was != now or type(was) is not type(now):
                return path_to(after, index, name)
    return None


class Walk:
    """Breadth first, so that no chain of objects is too long for it."""

    def __init__(
        self, root: nn.Module, why_unsupported: Callable[[nn.Module], str | None], ignored: tuple[str, ...]
    ) -> None:
        self.rows: list[Row] = []
        self.tensors: list[Tensor] = []
        self.tensor_rows: list[int] = []
        self.holders: list[Any] = []  # the objects and containers that must keep their contents
        self.held: list[Any] = []  # those that are described by their addresses
        self.arrays: list[Any] = []  # nothing reports a write to one, so each check reads them
        self.hooks: list[dict[Any, Any]] = []
        self.classes: set[type] = set()
        self.has_custom_code = False  # a hint only: what counts is what a call runs
        self.refusal: str | None = None
        self._why_unsupported = why_unsupported
        self._ignored = ignored
        self._numbers = {id(root): (0,)}
        self._queue: list[tuple[Any, int, Any]] = [(root, 0, "")]
        for value, parent, name in self._queue:
            names, values = self._open(value)
            described = list(map(self._describe, values, names))
            self.rows.append(Row(parent, name, names, described))
            if self.refusal:  # what was seen so far holds the cause, and will show when it is gone
                break
        del self._queue

    def _describe(self, value: Any, name: Any) -> Any:
        if type(value) in _EXACT_VALUES:
            return value
        if isinstance(value, float):
            return float.__name__, rounded(value)
        if number := self._numbers.get(id(value)):
            return number
        if not isinstance(value, (Tensor, nn.Module, dict, *ARRAYS)) and (key := key_of(value)):
            return key
        if type(value) is tuple and all(type(item) in _EXACT_VALUES for item in value):
            return repr(value), None  # equal tuples count as one, whether or not they are one object
        number = self._numbers[id(value)] = (len(self._queue),)
        self._queue.append((value, len(self.rows), name))
        return number

    def _open(self, value: Any) -> tuple[tuple[Any, ...], Iterable[Any]]:
        """The names and values of its parts."""
        if isinstance(value, nn.Module):
            return self._open_module(value)
        if isinstance(value, Tensor):
            return self._open_tensor(value)
        if type(value) is dict:
            self.holders.append(value)
            self.held += [key for key in value if type(key) is not str]  # they may print as addresses
            return tuple(value), value.values()
        parts = self._parts_of(value)
        return tuple(parts), parts.values()

    def _open_module(self, module: nn.Module) -> tuple[tuple[Any, ...], Iterable[Any]]:
        attributes = vars(module)
        self.holders += (module, attributes)
        # It is never called, so only its entries matter. Most modules that a LoRA adds are of this kind.
        if entries := registry_entries(module):
            return (entries,), (attributes[entries],)
        self.classes.add(type(module))
        if isinstance(module, torch.jit.ScriptModule) or (self.rows and is_torch_compiled(module)):
            self.refusal = f"a submodule is compiled on its own ({type(module).__name__})"
            return (), ()
        self.refusal = self._why_unsupported(module)
        self.hooks += (tables := _hooks_of(attributes))
        self.holders += (*tables, *(attributes[name] for name in MODULE_CONTENTS if not attributes[name]))
        own_names = _own_names(tuple(attributes), self._ignored)
        names = ("__class__", *own_names, *filter(attributes.get, MODULE_CONTENTS))
        values = [type(module), *map(attributes.__getitem__, names[1:])]
        if not any(tables):
            return names, values
        for hook in (hook for table in tables for hook in table.values()):
            self._require_watchable(hook)
        # Without their keys, which are serial numbers.
        return (*names, "hooks"), [*values, tuple(tuple(table.values()) for table in tables)]

    def _open_tensor(self, tensor: Tensor) -> tuple[tuple[Any, ...], Iterable[Any]]:
        if not is_plain_tensor(tensor):
            self.refusal = f"a weight is no plain tensor ({type(tensor).__name__})"
            return (), ()
        self.tensors.append(tensor)
        self.tensor_rows.append(len(self.rows))
        form = f"{tuple(tensor.shape)} {tensor.stride()} {tensor.dtype} {tensor.device}"
        return ("__class__", "its shape, strides, dtype or device"), (type(tensor), form)

    def _parts_of(self, value: Any) -> dict[Any, Any]:
        if isinstance(value, type):
            return self._parts_of_class(value)
        if isinstance(value, types.MethodType):
            return {"__func__": value.__func__, "__self__": value.__self__}
        if isinstance(value, functools.partial):
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        if isinstance(value, types.FunctionType) and is_trusted(value.__code__, value.__globals__):
            cells = dict(enumerate(value.__closure__ or ()))
            return {"__code__": self._hold(value.__code__), **cells}
        if isinstance(value, types.CellType):
            self.holders.append(value)
            return dict(enumerate(gc.get_referents(value)))  # nothing, if it is empty
        if isinstance(value, ARRAYS):
            self.arrays.append(value)
            return {"values": repr(key_of(value) or self._hold(value))}
        if _is_custom(value):  # its class may be a library's, patched for a while
            self.has_custom_code = True
            return {"identity": self._hold(value), "__class__": type(value)}
        if isinstance(value, _NEVER_READ):
            return {"identity": self._hold(value)}
        return self._parts_of_object(value)

    def _parts_of_object(self, value: Any) -> dict[Any, Any]:
        self.holders.append(value)
        parts: dict[Any, Any] = {"__class__": type(value)}
        if isinstance(value, list | tuple | set | frozenset | deque):
            parts |= dict(enumerate(value))
        elif isinstance(value, dict):
            parts |= value
        elif not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
            parts["identity"] = self._hold(value)
        self.classes.add(type(value))
        if isinstance(getattr(value, "__dict__", None), dict) and type(value) is not OrderedDict:
            self.holders.append(vars(value))
            parts |= {f".{name}" if name in parts else name: part for name, part in vars(value).items()}
        kind: type = type(value)
        return parts | {name: getattr(value, name, None) for name in _slots_of(kind)}

    def _parts_of_class(self, kind: type) -> dict[Any, Any]:
        """Patching a class changes every instance."""
        self.holders.append(vars(kind))
        parts: dict[Any, Any] = {"identity": self._hold(kind), **dict(enumerate(kind.__bases__))}
        for name, part in vars(kind).items():
            if callable(part) or hasattr(type(part), "__get__"):
                parts[name] = self._hold(part)
                self.has_custom_code |= _is_custom(part)
            elif not name.startswith("__"):
                parts[name] = part if key_of(part) or isinstance(part, Tensor) else self._hold(part)
        return parts

    def _hold(self, value: Any) -> int:
        self.held.append(value)
        return id(value)

    def _require_watchable(self, hook: Any) -> None:
        while isinstance(hook, functools.partial):
            hook = hook.func
        if isinstance(hook, types.MethodWrapperType) or (
            isinstance(hook, types.BuiltinFunctionType) and not is_trusted_builtin(hook)
        ):
            self.refusal = f"custom Python code may have side effects ({hook.__qualname__})"


def _is_custom(value: Any) -> bool:
    """Whether calling it runs untrusted code. That is refused anyway, so its own state does not matter."""
    function = value if isinstance(value, types.FunctionType) or not callable(value) else type(value).__call__
    return isinstance(function, types.FunctionType) and not is_trusted(
        function.__code__, function.__globals__
    )


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str]:
    attributes = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, slot in attributes if isinstance(slot, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=1024)
def _own_names(names: tuple[str, ...], ignored: tuple[str, ...]) -> list[str]:
    """A module's attributes, without what PyTorch and this package keep on it."""
    bookkeeping = {*vars(nn.Module()), *ignored, *[CALL_SLOT] * (OWN_ATTRIBUTE in names)} - {"training"}
    return [name for name in names if name not in bookkeeping and not name.startswith(OWN_ATTRIBUTE)]
