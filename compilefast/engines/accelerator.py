"""What takes over a module's `__call__`. Its class, `forward` and state dict stay as they are."""

import functools
import inspect
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.components import images_per_pass, role_of
from compilefast.counters import Counters
from compilefast.engines.fallback import run_or_fall_back
from compilefast.engines.fused import FusedEngine
from compilefast.engines.host_timesteps import expect_step
from compilefast.engines.inductor import InductorEngine
from compilefast.engines.layout import restore_layout
from compilefast.engines.numbers import Numbers
from compilefast.options import Options
from compilefast.runtime.call import describe_call
from compilefast.runtime.guard import OWN_ATTRIBUTE
from compilefast.torch_internals import CALL_SLOT, call_original

# Copying and pickling a module drop its call slot, but take this second reference along.
_KEPT_IN_COPIES = OWN_ATTRIBUTE


def install(module: nn.Module, name: str, options: Options) -> "Accelerator":
    accelerator = vars(module)[CALL_SLOT] = vars(module)[_KEPT_IN_COPIES] = Accelerator(module, name, options)
    return accelerator


def accelerator_of(module: nn.Module) -> "Accelerator | None":
    found = vars(module).get(CALL_SLOT)
    return found if isinstance(found, Accelerator) else None


def uninstall(module: nn.Module) -> None:
    if accelerator := accelerator_of(module):
        with accelerator.lock:
            del vars(module)[CALL_SLOT], vars(module)[_KEPT_IN_COPIES]
            accelerator.release()
            restore_layout(module)


class Accelerator:
    def __init__(self, module: nn.Module, name: str, options: Options) -> None:
        self.options = options
        self.counters = Counters(name, options.strict)
        self.lock = threading.RLock()
        self.pipelines: weakref.WeakSet[Any] = weakref.WeakSet()  # whose schedulers it looks after
        # Weak, so that deleting a pipeline frees its memory at once, as it does in eager.
        self._module = weakref.ref(module, lambda _: self.release())
        self._role = role_of(module)
        self._numbers = Numbers(self._role)
        self._argument_names = list(inspect.signature(type(module).forward).parameters)[1:]
        self._engine: FusedEngine | InductorEngine | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (self._module(), self.counters.name, self.options)

    def release(self) -> None:
        if self._engine:
            self._engine.release()
        self._engine = None
        self._numbers.forget()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None  # only its own `__call__` leads here
        original = functools.partial(call_original, module, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():  # inside someone else's torch.compile
            return original()
        return run_or_fall_back(functools.partial(self._run, module, args, kwargs), original, self.counters)

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._role.is_vae_half and len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            parts = args[0].split(images_per_pass(module, args[0]))
            if len(parts) > 1:
                return torch.cat([self._run(module, (part,), {}) for part in parts])

        named = dict(zip(self._argument_names, args, strict=False)) | kwargs
        tensors = self._numbers.as_tensors(named)
        if tensors:
            args = tuple(
                tensors.get(name, value) for name, value in zip(self._argument_names, args, strict=False)
            )
            kwargs = {name: tensors.get(name, value) for name, value in kwargs.items()}
        call = describe_call(args, kwargs, self._argument_names, self._role.conditioning, self._role.late)
        timestep = named.get(self._role.timestep or "")
        with self.lock:
            for pipeline in self.pipelines:
                expect_step(getattr(pipeline, "scheduler", None), timestep)
            if self._engine is None:
                engine = FusedEngine if self.options.engine == "fused" else InductorEngine
                self._engine = engine(self._role, self.options, self.counters)
            return self._engine.run(module, call, timestep)
