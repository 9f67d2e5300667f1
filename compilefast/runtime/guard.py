"""Everything about a module that a recording depends on, and a quick check that none of it changed.

The check compares identities and addresses in bulk. Only when it fails is the module walked
again, and a state that was seen before (a LoRA switched back, say) then finds its program.
"""

import functools
import hashlib
import operator
import sys
import types
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from compilefast.graph.record import PLAIN_VALUES
from compilefast.runtime.references import Identities, References, rounded
from compilefast.runtime.weights import Weights, is_plain_tensor
from compilefast.torch_internals import CALL_SLOT, MODULE_CONTENTS, MODULE_HOOKS, registry_entries

# Code from elsewhere may do things that no recording sees, such as collecting attention maps.
NATIVE_PACKAGES = frozenset(("torch", "diffusers", "transformers", "peft"))
OWN_ATTRIBUTE = "_compilefast"  # the prefix of what this package keeps on a module
# Those packages wrap some of their own methods in decorators from these.
_DECORATORS = sys.stdlib_module_names | {"typing_extensions", "huggingface_hub"}
_MODULE_TABLES = (*MODULE_HOOKS, *MODULE_CONTENTS)
_hooks_of = operator.itemgetter(*MODULE_HOOKS)
_EXACT_VALUES = frozenset((type(None), bool, int, str))


class Snapshot:
    def __init__(self, module: nn.Module) -> None:
        walk = _Walk()
        walk.visit_module(module)
        # Equal for two states that record the same graph, whatever their weights' values.
        self.structure = hashlib.blake2b(repr(walk.description).encode()).digest()
        self.weights = Weights(walk.tensors)
        self.foreign = walk.foreign
        self.classes = frozenset(walk.classes)
        # The root has to stay free to die, so it is asked at each check.
        self._references = References([holder for holder in walk.holders if holder is not module])
        self._root = Identities(_contents_of(module))
        self._hooks = walk.hooks
        self._hook_counts = list(map(len, self._hooks))

    def still_holds(self, module: nn.Module) -> bool:
        return (
            self.has_same_objects(module) and self.weights.are_in_place() and self.weights.have_their_form()
        )

    def has_same_objects(self, module: nn.Module) -> bool:
        return self._references.are_unchanged() and self._root.are_still(_contents_of(module))

    def no_hook_was_added(self) -> bool:
        return list(map(len, self._hooks)) == self._hook_counts


def _contents_of(module: nn.Module) -> tuple[Any, ...]:
    return type(module), *vars(module).values()


class _Walk:
    def __init__(self) -> None:
        self.description: list[Any] = []
        self.tensors: list[Tensor] = []
        self.holders: list[Any] = []  # the objects and containers that must keep their contents
        self.hooks: list[dict[Any, Any]] = []
        self.classes: set[type] = set()
        self.foreign: str | None = None
        self._seen: dict[int, int] = {}
        self._bases: set[type] = set()

    def visit(self, value: Any) -> None:
        if type(value) in _EXACT_VALUES:
            self.description.append(value)
        elif isinstance(value, float):
            self.description.append(rounded(value))
        elif isinstance(value, PLAIN_VALUES):
            self.description.append(value)
        elif isinstance(value, tuple):
            self._visit_items(value)
        elif id(value) in self._seen:
            self.description.append(("same as", self._seen[id(value)]))
        elif isinstance(value, nn.Module):
            if vars(value).get(CALL_SLOT) is not None:
                self._refuse(f"a submodule is compiled on its own ({type(value).__name__})")
            self.visit_module(value)
        else:
            self._seen[id(value)] = len(self._seen)
            self._visit_new(value)

    def visit_module(self, module: nn.Module) -> None:
        self._seen[id(module)] = len(self._seen)
        if entries := registry_entries(module):
            self._visit_registry(module, entries)
            return
        attributes = self._enter(module)
        forward = attributes.get("forward")
        if forward is not None and not isinstance(forward, types.MethodType):
            self._refuse(f"forward is replaced, as CPU offload does ({type(module).__name__})")
        self.hooks += _hooks_of(attributes)
        for name in _MODULE_TABLES:
            self.holders.append(attributes[name])
            if attributes[name]:
                self.description.append(name)
                self._visit_named(attributes[name], by_name=name in MODULE_CONTENTS)
        self._visit_named({name: attributes[name] for name in _own_names(tuple(attributes))})

    def _visit_registry(self, registry: nn.Module, entries: str) -> None:
        """It is never called, so only its entries matter. Most modules that a LoRA adds are of this kind."""
        self.description.append(entries)
        self.holders += (registry, vars(registry), vars(registry)[entries])
        self._visit_named(vars(registry)[entries])

    def _visit_new(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if not is_plain_tensor(value):
                self._refuse(f"a weight is no plain tensor ({type(value).__name__})")
                return
            self.tensors.append(value)
            self.description.append((tuple(value.shape), value.dtype, value.device))
        elif isinstance(value, dict):
            self.holders.append(value)
            self._visit_named(value)
        elif isinstance(value, list | set):
            self.holders.append(value)
            self._visit_items(value)
        elif isinstance(value, functools.partial):
            self._visit_items((value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            self._visit_items((value.__func__, value.__self__))
        elif isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
            self._visit_code(value)
        elif _package(type(value)) in NATIVE_PACKAGES and hasattr(value, "__dict__"):
            self._visit_named(self._enter(value))
        else:
            if callable(value):
                self._visit_code(type(value))
            self.description.append((type(value), id(value)))

    def _enter(self, owner: Any) -> dict[str, Any]:
        kind = type(owner)
        self.holders += (owner, vars(owner))
        self.description.append(kind.__qualname__)
        if kind not in self.classes:
            self.classes.add(kind)
            self._visit_code(kind)
            for base in kind.__mro__[:-1]:
                self._visit_methods(base)
        return vars(owner)

    def _visit_methods(self, kind: type) -> None:
        """Patching a class changes every instance."""
        if kind not in self._bases:
            self._bases.add(kind)
            self.holders.append(vars(kind))
            for name, method in vars(kind).items():
                may_run = name == "__call__" or not name.startswith("__")
                if may_run and isinstance(method, types.FunctionType) and _package(method) not in _DECORATORS:
                    self._visit_code(method)

    def _visit_code(self, code: Any) -> None:
        package = _package(code)
        self.description.append((package, code.__qualname__))
        if package not in NATIVE_PACKAGES and not isinstance(code, types.BuiltinFunctionType):
            self._refuse(f"custom Python code may have side effects ({code.__qualname__})")

    def _visit_items(self, items: Collection[Any]) -> None:
        self.description.append(len(items))
        for item in items:
            self.visit(item)

    def _visit_named(self, items: dict[Any, Any], by_name: bool = True) -> None:
        if items:
            self.description.append(tuple(items) if by_name else len(items))
            for value in items.values():
                self.visit(value)
        else:
            self.description.append(0)

    def _refuse(self, reason: str) -> None:
        self.foreign = self.foreign or reason


@functools.lru_cache(maxsize=1024)
def _own_names(names: tuple[str, ...]) -> list[str]:
    """A module's attributes, without what PyTorch and this package keep on it."""
    bookkeeping = {*vars(nn.Module()), CALL_SLOT} - {"training"}
    return [name for name in names if name not in bookkeeping and not name.startswith(OWN_ATTRIBUTE)]


def _package(code: Any) -> str:
    # `functools.wraps` copies `__module__`; a function's globals tell where it was really written.
    module = code.__globals__.get("__name__") if isinstance(code, types.FunctionType) else code.__module__
    return (module or "").partition(".")[0]
