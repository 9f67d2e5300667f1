"""What takes over a module's `__call__`. Its class, `forward` and state dict stay as they are."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from compilefast.counters import Counters
from compilefast.engines.component import Component
from compilefast.engines.fallback import runs_in_eager
from compilefast.engines.layout import restore_layout
from compilefast.engines.role import Role
from compilefast.guard.snapshot import Snapshot
from compilefast.guard.walk import OWN_ATTRIBUTE
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.torch_internals import CALL_SLOT, call_original, module_called_in

Listeners = weakref.WeakKeyDictionary[Any, Callable[[Any, Any], None]]


def install(module: nn.Module, name: str, options: Options, role: Role | None = None) -> "Accelerator":
    accelerator = Accelerator(name, options, role or Role())
    accelerator.bind(module)
    return accelerator


def accelerator_of(module: nn.Module) -> "Accelerator | None":
    found = vars(module).get(OWN_ATTRIBUTE)
    return found.for_module(module) if isinstance(found, Accelerator) else None


def uninstall(module: nn.Module) -> None:
    if accelerator := accelerator_of(module):
        with accelerator.lock():
            if vars(module).get(CALL_SLOT) is accelerator:
                del vars(module)[CALL_SLOT]
            del vars(module)[OWN_ATTRIBUTE]
            accelerator.release()
            restore_layout(module)


class Accelerator:
    def __init__(self, name: str, options: Options, role: Role) -> None:
        self.options = options
        self.role = role
        self.counters = Counters(name, options.strict)
        self.lock = ProcessLock()
        # Each is called with its key and the timestep, before the model is launched.
        self.listeners = Listeners()
        self._module: Callable[[], nn.Module | None] = lambda: None
        self._component: Component | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        module, settings = self._module(), (self.counters.name, self.options, self.role)
        return (Accelerator, settings) if module is None else (install, (module, *settings))

    def bind(self, module: nn.Module) -> None:
        # Weak, so that deleting a pipeline frees its memory at once, as it does in eager.
        self._module = weakref.ref(module, lambda _: self.release())
        vars(module)[CALL_SLOT] = vars(module)[OWN_ATTRIBUTE] = self

    def for_module(self, module: nn.Module) -> "Accelerator":
        """However a module was copied, the copy finds this one among its attributes, and gets its own."""
        return (
            self if self._module() is module else install(module, self.counters.name, self.options, self.role)
        )

    @property
    def snapshot(self) -> Snapshot | None:
        """That of the module's latest call, unchecked."""
        return component.snapshot if (component := self._component) else None

    def release(self) -> None:
        if self._component:
            self._component.release()
        self._component = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # inside someone else's torch.compile
            return call_original(self._module(), *args, **kwargs)  # type: ignore[arg-type]
        module = module_called_in(sys._getframe(1))
        module = self._module() if module is None else module
        assert module is not None  # only a module that holds it leads here
        if runs_in_eager():
            return call_original(module, *args, **kwargs)
        component = self.for_module(module).component(module)
        return component.call(module, args, kwargs, self.role.output_layout(sys._getframe(1)))

    def component(self, module: nn.Module) -> Component:
        if (component := self._component) is None:
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            announce = functools.partial(_announce, self.listeners)
            with self.lock():
                component = self._component = self._component or Component(
                    self.role, self.options, self.counters, self.lock, names, announce
                )
        return component


def _announce(listeners: Listeners, timestep: Any) -> None:
    for subject, listener in listeners.items():
        listener(subject, timestep)
