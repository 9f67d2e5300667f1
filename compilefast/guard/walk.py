"""Describe all the state that a module's code can reach from it, one row for each object."""

import functools
import gc
import logging
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from compilefast.guard.mixing import mixing_of
from compilefast.guard.rules import Rules, View, is_custom
from compilefast.guard.trust import is_foreign_extension
from compilefast.guard.values import ARRAYS, key_of
from compilefast.guard.vouched import Binding, globals_named_by, own_functions, vouched_code
from compilefast.runtime.scales import Scale, rounded
from compilefast.runtime.weights import is_plain_tensor
from compilefast.torch_internals import (
    CALL_SLOT,
    MODULE_CONTENTS,
    MODULE_HOOKS,
    registry_entries,
)

OWN_ATTRIBUTE = "_compilefast"  # the prefix of what this package keeps on a module
_hooks_of = operator.itemgetter(*MODULE_HOOKS)
_EXACT_VALUES = frozenset((type(None), bool, int, str))
_NEVER_READ = (types.ModuleType, types.BuiltinFunctionType, logging.Logger)
_WIDTHS = ("in_features", "out_features", "in_channels", "out_channels")  # a layer goes by its weight's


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

    def __init__(self, root: nn.Module, rules: Rules) -> None:
        """What is around the root's own `forward` is left out, as it is of a recording."""
        self.rows: list[Row] = []
        self.tensors: list[Tensor] = []
        self.tensor_rows: list[int] = []
        self.holes: list[nn.Module] = []
        self.holders: list[Any] = []  # the objects and containers that must keep their contents
        self.bindings: list[Binding] = []  # and the globals of vouched code, which must keep their values
        self.held: list[Any] = []  # those that are described by their addresses
        self.arrays: list[Any] = []  # nothing reports a write to one, so each check reads them
        self.hooks: list[dict[Any, Any]] = []
        self.classes: set[type] = set()
        self.vouched = vouched_code(rules.trusted)
        self.has_custom_code = False  # a hint only: what counts is what a call runs
        self.refusal: str | None = None
        self.scales: list[Scale] = []
        self.inner_tables: list[tuple[Any, Any]] = []
        self.low_rank: list[int] = []  # the tensors whose rank no row tells
        self.hides_call_scale = False  # whether that would change more than `scales`
        self._scale_numbers: dict[tuple[int, Any], int] = {}
        self._rank_dims: dict[int, int] = {}  # of those tensors and their layers, by address
        self._classes_of_holes: set[type] = set()
        self._rules = rules
        self._numbers = {id(root): (0,)}
        self._queue: list[tuple[Any, int, Any]] = [(root, 0, "")]
        starts = []
        for value, parent, name in self._queue:
            starts.append(len(self.holders))
            names, values = self._open(value)
            described = list(map(self._describe, values, names))
            self.rows.append(Row(parent, name, names, described))
            if self.refusal:
                self._keep_only_the_cause([*starts, len(self.holders)])
                break
        del self._queue

    def _keep_only_the_cause(self, starts: list[int]) -> None:
        """What leads to it will show when it is gone."""
        path = [len(self.rows) - 1]
        while path[-1]:
            path.append(self.rows[path[-1]].parent)
        self.holders = [holder for row in path for holder in self.holders[starts[row] : starts[row + 1]]]
        self.tensors, self.tensor_rows, self.holes, self.arrays, self.hooks = [], [], [], [], []
        self.scales, self.inner_tables, self.low_rank = [], [], []

    def _describe(self, value: Any, name: Any) -> Any:
        if type(value) in _EXACT_VALUES:
            return value
        if type(value) is Scale:
            return self._describe_scale(value)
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

    def _describe_scale(self, scale: Scale) -> Any:
        number = self._scale_numbers.setdefault((id(scale.table), scale.key), len(self.scales))
        if number == len(self.scales):
            self.scales.append(scale)
        return "a scale", number, scale.is_switch and bool(scale.table[scale.key] == 0)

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
        attributes, rules, is_root = vars(module), self._rules, not self.rows
        tables = () if is_root else _hooks_of(attributes)
        self.holders += () if is_root else (module, attributes, *tables)
        # It is never called, so only its entries matter. Most modules that a LoRA adds are of this kind.
        if entries := registry_entries(module):
            return (entries,), (attributes[entries],)
        if not is_root and rules.is_hole(module):
            return self._open_hole(module)
        self.classes.add(type(module))
        around = None if is_root else rules.why_not_around(module, self.vouched)
        self.refusal = around or rules.why_not_inside(module, self.vouched)
        if self.refusal:  # undoing a patch of a class may end it
            helpers = map(type, rules.library.helpers_of(module))
            self.holders += [vars(base) for kind in (type(module), *helpers) for base in kind.__mro__[:-1]]
            return (), ()
        self.hooks += tables
        self.holders += (attributes[name] for name in MODULE_CONTENTS if not attributes[name])
        ignored = ignored_on(rules, is_root) + (_WIDTHS if id(module) in self._rank_dims else ())
        own_names = own_names_of(tuple(attributes), ignored)
        names = ("__class__", *own_names, *filter(attributes.get, MODULE_CONTENTS))
        values = [type(module), *map(attributes.__getitem__, names[1:])]
        takes_view = rules.takes_views and not is_root and not any(tables) and "forward" not in attributes
        if takes_view and (view := rules.library.view_of(module, dict(zip(names, values, strict=True)))):
            return self._open_view(view)
        self.hides_call_scale |= rules.library.follows_call_scale(module)
        if not any(tables):
            return names, values
        # Without their keys, which are serial numbers.
        return (*names, "hooks"), [*values, tuple(tuple(table.values()) for table in tables)]

    def _open_hole(self, layer: nn.Module) -> tuple[tuple[Any, ...], Iterable[Any]]:
        if type(layer) not in self._classes_of_holes:
            self._classes_of_holes.add(type(layer))
            self.holders += map(vars, type(layer).__mro__[:-1])
        self.holes.append(layer)
        forms = [(tuple(weight.shape), weight.dtype) for weight in layer.parameters()]
        names = "identity of its class", "its weights' forms", "what it mixes"
        return names, (self._hold(type(layer)), repr(forms), repr(mixing_of(layer)))

    def _open_view(self, view: View) -> tuple[tuple[Any, ...], Iterable[Any]]:
        self.holders += view.holders
        self.inner_tables += view.inner_tables
        for layer, dim in view.low_rank.items():
            self._rank_dims[id(layer)] = self._rank_dims[id(layer.weight)] = dim
        return tuple(view.parts), view.parts.values()

    def _open_tensor(self, tensor: Tensor) -> tuple[tuple[Any, ...], Iterable[Any]]:
        if not is_plain_tensor(tensor):
            self.refusal = f"a weight is no plain tensor ({type(tensor).__name__})"
            return (), ()
        self.tensors.append(tensor)
        self.tensor_rows.append(len(self.rows))
        sizes, strides = list(tensor.shape), tensor.stride()
        if id(tensor) in self._rank_dims:
            self.low_rank.append(len(self.tensors) - 1)
            sizes[self._rank_dims[id(tensor)]], strides = -1, ()
        form = f"{sizes} {strides} {tensor.dtype} {tensor.device}"
        return ("__class__", "its shape, strides, dtype or device"), (type(tensor), form)

    def _parts_of(self, value: Any) -> dict[Any, Any]:
        if isinstance(value, type):
            return self._parts_of_class(value)
        if isinstance(value, types.MethodType):
            return {"__func__": value.__func__, "__self__": value.__self__}
        if isinstance(value, functools.partial):
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        if isinstance(value, types.FunctionType) and not is_custom(value, self.vouched):
            return self._parts_of_function(value)
        if isinstance(value, types.CellType):
            self.holders.append(value)
            return dict(enumerate(gc.get_referents(value)))  # nothing, if it is empty
        if isinstance(value, ARRAYS):
            self.arrays.append(value)
            return {"values": repr(key_of(value) or self._hold(value))}
        # Calling it is refused, so only vouched code reads its state. Its class may be patched for a while.
        if is_custom(value, self.vouched):
            self.has_custom_code = True
            state = self._parts_of_object(value) if self.vouched else {}
            return state | {"identity": self._hold(value), "__class__": type(value)}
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
        is_own = bool(self.vouched) and is_foreign_extension(kind.__module__)
        parts: dict[Any, Any] = {"identity": self._hold(kind), **dict(enumerate(kind.__bases__))}
        for name, part in vars(kind).items():
            if own := [f for f in own_functions(part) if self._is_vouched(f)] if self.vouched else []:
                parts[name] = tuple(own)
            elif callable(part) or hasattr(type(part), "__get__"):
                parts[name] = self._hold(part)
                self.has_custom_code |= is_custom(part, self.vouched)
            elif not name.startswith("__"):
                is_followed = is_own or key_of(part) or isinstance(part, Tensor)
                parts[name] = part if is_followed else self._hold(part)
        return parts

    def _hold(self, value: Any) -> int:
        self.held.append(value)
        return id(value)

    def _is_vouched(self, value: Any) -> bool:
        return isinstance(value, types.FunctionType) and bool(self.vouched) and value.__code__ in self.vouched

    def _parts_of_function(self, function: types.FunctionType) -> dict[Any, Any]:
        parts: dict[Any, Any] = {"__code__": self._hold(function.__code__)}
        parts |= enumerate(function.__closure__ or ())
        if not self._is_vouched(function):
            return parts
        bindings = globals_named_by(function)
        self.bindings += bindings
        named = {f"{table.get('__name__')}.{name}": table[name] for table, name in bindings}
        return (
            parts
            | named
            | {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
            | {"attributes": vars(function)}
        )


def ignored_on(rules: Rules, is_root: bool) -> tuple[str, ...]:
    library = rules.library
    records = library.adapter_records if rules.takes_views else ()
    return (*library.bookkeeping, *library.wrapping, *records, "forward") if is_root else library.bookkeeping


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str]:
    attributes = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, slot in attributes if isinstance(slot, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=1024)
def own_names_of(names: tuple[str, ...], ignored: tuple[str, ...]) -> list[str]:
    """A module's attributes, without what PyTorch and this package keep on it."""
    bookkeeping = {*vars(nn.Module()), *ignored, *[CALL_SLOT] * (OWN_ATTRIBUTE in names)} - {"training"}
    return [name for name in names if name not in bookkeeping and not name.startswith(OWN_ATTRIBUTE)]
