"""What takes over a module's `__call__`. Its class, `forward` and state dict stay as they are."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.counters import Counters
from compilefast.engines.fallback import Original, run_or_fall_back, runs_in_eager
from compilefast.engines.fused import FusedEngine
from compilefast.engines.inductor import InductorEngine
from compilefast.engines.layout import restore_layout
from compilefast.engines.numbers import Numbers
from compilefast.engines.role import Role
from compilefast.errors import Unsupported
from compilefast.guard.arguments import describe_call
from compilefast.guard.modes import require_plain_inference
from compilefast.guard.walk import OWN_ATTRIBUTE
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.torch_internals import CALL_SLOT, call_original, module_called_in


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
        self.listeners: weakref.WeakKeyDictionary[Any, Callable[[Any, Any], None]] = (
            weakref.WeakKeyDictionary()
        )
        self._module: Callable[[], nn.Module | None] = lambda: None
        self._numbers = Numbers(role)
        self._argument_names: list[str] = []
        self._engine: FusedEngine | InductorEngine | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        module, settings = self._module(), (self.counters.name, self.options, self.role)
        return (Accelerator, settings) if module is None else (install, (module, *settings))

    def bind(self, module: nn.Module) -> None:
        # Weak, so that deleting a pipeline frees its memory at once, as it does in eager.
        self._module = weakref.ref(module, lambda _: self.release())
        self._argument_names = list(inspect.signature(type(module).forward).parameters)[1:]
        vars(module)[CALL_SLOT] = vars(module)[OWN_ATTRIBUTE] = self

    def for_module(self, module: nn.Module) -> "Accelerator":
        """However a module was copied, the copy finds this one among its attributes, and gets its own."""
        return (
            self if self._module() is module else install(module, self.counters.name, self.options, self.role)
        )

    def release(self) -> None:
        if self._engine:
            self._engine.release()
        self._engine = None
        self._numbers.forget()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # inside someone else's torch.compile
            return call_original(self._module(), *args, **kwargs)  # type: ignore[arg-type]
        module = module_called_in(sys._getframe(1))
        module = self._module() if module is None else module
        assert module is not None  # only a module that holds it leads here
        if runs_in_eager():
            return call_original(module, *args, **kwargs)
        return self.for_module(module).run(module, args, kwargs, self.role.output_layout(sys._getframe(1)))

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], layout: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            parts = self.role.passes(module, args[0])
            if len(parts) > 1 and self._is_plain(module, args[0]):
                return torch.cat([self.run(module, (part,), {}, layout) for part in parts])
        original = Original(functools.partial(call_original, module, *args, **kwargs))
        fast = functools.partial(self._run_fast, module, args, kwargs, original, layout)
        return run_or_fall_back(fast, original, self.counters)

    def _run_fast(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        original: Original,
        layout: Any,
    ) -> Any:
        require_plain_inference(())  # first, since a mode would see what follows
        named = dict(zip(self._argument_names, args, strict=False)) | kwargs
        tensors = self._numbers.as_tensors(named)
        if tensors:
            args = tuple(
                tensors.get(name, value) for name, value in zip(self._argument_names, args, strict=False)
            )
            kwargs = {name: tensors.get(name, value) for name, value in kwargs.items()}
        call = describe_call(args, kwargs, self._argument_names, self.role.conditioning, self.role.late)
        timestep = named.get(self.role.timestep or "")
        with self.lock():
            for subject, listener in self.listeners.items():
                listener(subject, timestep)
            return self._started_engine().run(module, call, original, timestep, layout)

    def _started_engine(self) -> FusedEngine | InductorEngine:
        if self._engine is None:
            engine = FusedEngine if self.options.engine == "fused" else InductorEngine
            self._engine = engine(self.role, self.options, self.counters, self.lock)
        return self._engine

    def _is_plain(self, module: nn.Module, batch: Tensor) -> bool:
        """Whether nobody could notice that the batch is run in parts."""
        with self.lock():
            snapshot = self._started_engine().examiner.snapshot(module)
        try:
            require_plain_inference([batch, *snapshot.weights.tensors])
        except Unsupported:
            return False
        return not (snapshot.refusal or snapshot.has_custom_code or module.training)
