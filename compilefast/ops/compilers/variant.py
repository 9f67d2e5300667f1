"""One compilation of a kernel, as bytes from which a process that has not imported torch can make it.

A kernel's module imports torch, which takes as long as the slowest compilation. So a kernel travels by value,
with the globals that it names.
"""

import copy
import functools
import hashlib
import importlib
import io
import marshal
import pickle
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from types import FunctionType, ModuleType
from typing import Any

from compilefast.ops.compilers.sources import globals_of, is_jitted, settle_key
from compilefast.ops.toolchain import constexpr_function, gluon_jit, jit


@dataclass(frozen=True)
class Pointer:
    """Stands for an aligned tensor, which spares holding the memory."""

    dtype: Any

    @staticmethod
    def data_ptr() -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Pointer, (str(self.dtype),)  # Triton goes by its name


@dataclass(frozen=True, eq=False)
class Variant:
    kernel: Any
    args: list[Any]
    options: dict[str, Any]

    @classmethod
    def of(cls, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> "Variant":
        return cls(kernel, list(map(_without_memory, args)), options)

    @functools.cached_property
    def name(self) -> str:
        """The same in every process. No number among the arguments causes a compilation."""
        settle_key(self.kernel)
        forms = _form(tuple(self.args))
        digest = hashlib.sha256(repr((self.kernel.cache_key, forms, self.options)).encode())
        return f"{self.kernel.__name__}-{digest.hexdigest()[:24]}"

    def compile(self) -> Any:
        settle_key(self.kernel)
        return self.kernel.warmup(*self.args, grid=(1,), **self.options)

    def packed(self) -> bytes:
        """For `pickle.loads`."""
        _Packer(file := io.BytesIO()).dump(self)
        return file.getvalue()


def _without_memory(arg: Any) -> Any:
    if type(arg) is tuple:
        return tuple(map(_without_memory, arg))
    if hasattr(arg, "data_ptr"):
        return Pointer(arg.dtype)
    if hasattr(arg, "block_shape"):  # a tensor descriptor
        arg = copy.copy(arg)
        arg.base = Pointer(arg.base.dtype)
        arg.shape, arg.strides = list(arg.shape), list(arg.strides)
    return arg


def _form(arg: Any) -> Any:
    if type(arg) is tuple:
        return [_form(each) for each in arg if not isinstance(each, int | float)]
    return (arg.base, arg.block_shape, getattr(arg, "layout", None)) if hasattr(arg, "block_shape") else arg


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Triton's key counts a constant once for each namespace, so one module's functions share theirs.
        self._namespaces: dict[str, dict[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, type) and is_dataclass(value) and _may_import_torch(value.__module__):
            names = [field.name for field in fields(value)]  # of constants that a kernel is given together
            return functools.partial(make_dataclass, frozen=True), (value.__name__, names)
        if not is_jitted(value):
            return NotImplemented
        function = value.fn
        if _is_tritons(function.__module__):
            return getattr, (importlib.import_module(function.__module__), function.__name__)
        decorator = (
            constexpr_function if not hasattr(value, "warmup") else gluon_jit if value.is_gluon() else jit
        )
        parts = marshal.dumps(function.__code__), function.__defaults__, function.__annotations__
        namespace = self._namespaces.setdefault(function.__module__, {})
        return _rebuilt, (decorator, namespace, globals_of(value), *parts)


def _may_import_torch(module: str) -> bool:
    return module != __name__ and not _is_tritons(module)


def _is_tritons(module: str) -> bool:
    return module.partition(".")[0] == "triton"


def _rebuilt(
    decorator: Any,
    namespace: dict[str, Any],
    named: dict[str, Any],
    code: bytes,
    defaults: Any,
    annotations: Any,
) -> Any:
    """Triton reads the source from the file that the code names, and keys its cache by what it finds."""
    namespace.update(named)
    function = FunctionType(marshal.loads(code), namespace, argdefs=defaults)
    function.__annotations__ = annotations
    return decorator(function)
