"""Whose code a recording may stand for. Anyone else's may do things that no recording sees.

Code is judged by the file that it was compiled from, which no decorator, `__module__` or subclass changes.
"""

import functools
import importlib.util
import os
import sys
from types import CodeType, ModuleType
from typing import Any

_MODEL_LIBRARIES = ("diffusers", "transformers", "peft")
LIBRARIES = ("torch", *_MODEL_LIBRARIES)
# What those call on their way. The rest of the standard library has clocks, random numbers and mocks.
_HELPERS = (
    *("numpy", "accelerate", "huggingface_hub", "packaging", "typing_extensions", "torchvision", "einops"),
    "kernels",  # wraps transformers' attention. What it downloads lies elsewhere, and is not trusted.
    *("abc", "_collections_abc", "collections", "contextlib", "copy", "copyreg", "dataclasses", "enum"),
    *("functools", "inspect", "numbers", "operator", "os", "re", "threading", "types", "typing"),
    *("weakref", "_weakrefset", "importlib"),
)
# What runs below these is no part of the computation: modules' bodies, log handlers, ATen's own kernels,
# and annotations, which Python 3.14 evaluates when a signature is first read.
_OPAQUE = ("logging", "warnings", "_py_warnings", "importlib.metadata", "torch._native", "annotationlib")
# Their counters move with every compiled call in the process. Dynamo reads one whenever a module is made,
# as in slicing a ModuleList.
_COMPILERS = ("torch._dynamo", "torch._inductor")
_OWN = (
    "compilefast.engines",
    "compilefast.guard",
    "compilefast.torch_internals",
    "compilefast.pipelines.hook_search",
)


def is_library(code: CodeType) -> bool:
    """Whether a call may depend on the globals that it names."""
    return _lies_in(code.co_filename, LIBRARIES) and not _lies_in(code.co_filename, _COMPILERS)


def is_model_code(code: CodeType) -> bool:
    """A library's layers and their helpers, as against the plumbing that a recording also runs."""
    return _lies_in(code.co_filename, LIBRARIES if code.co_name == "forward" else _MODEL_LIBRARIES)


def is_opaque(code: CodeType) -> bool:
    return code.co_filename.startswith("<frozen importlib") or _lies_in(code.co_filename, _OPAQUE)


def is_trusted(code: CodeType, namespace: dict[str, Any]) -> bool:
    """`namespace` holds the code's globals."""
    file = code.co_filename
    if file == "<string>":  # as are the methods that dataclasses and named tuples generate
        if "_tuple_new" in namespace:
            return True
        file = str(namespace.get("__file__")) if code.co_name.startswith("__") else file
    return _lies_in(file, (*LIBRARIES, *_HELPERS, *_OWN)) or is_opaque(code)


def is_trusted_module(module: ModuleType) -> bool:
    return not is_foreign_extension(module.__name__)


def custom_code(name: str) -> str:
    return f"custom Python code may have side effects ({name})"


def is_trusted_builtin(function: Any) -> bool:
    """A function written in C runs unwatched, so it has to be one that only computes."""
    return (function.__module__ or "").partition(".")[0] in ("torch", "math", "_operator")


@functools.cache
def is_foreign_extension(module: str | None) -> bool:
    """Its functions can launch kernels of their own, which no recording sees."""
    package = (module or "builtins").partition(".")[0]
    return package not in (*sys.stdlib_module_names, *LIBRARIES, *_HELPERS)


@functools.cache
def _lies_in(file: str, modules: tuple[str, ...]) -> bool:
    if file.startswith("<frozen "):
        return file.removeprefix("<frozen ").removesuffix(">") in modules
    return not file.startswith("<") and _real_path(file).startswith(_places(modules))


@functools.cache
def _real_path(file: str) -> str:
    return os.path.realpath(file)


@functools.cache
def _places(modules: tuple[str, ...]) -> tuple[str, ...]:
    """Each module's file or folder, found without importing it."""
    places = []
    for name in modules:
        package, *inner = name.split(".")
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and spec.has_location:
            origin = os.path.realpath(spec.origin)
            is_package = spec.submodule_search_locations is not None
            stem = os.path.join(os.path.dirname(origin), *inner) if is_package else origin.removesuffix(".py")
            places += [stem + os.sep, stem + ".py"]
    return tuple(places)
