"""Make a diffusers pipeline fast with one line: ``pipe = compilefast.compile(pipe)``."""

import importlib
from typing import TYPE_CHECKING, Any

from compilefast import errors
from compilefast.counters import Stats

if TYPE_CHECKING:
    from compilefast.api import Parallel, compile, explain, restore, stats, warmup

__version__ = "0.2.0"
__all__ = ["Parallel", "Stats", "compile", "errors", "explain", "restore", "stats", "warmup"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that reading a result file does not import torch.
    if name in __all__:
        return getattr(importlib.import_module("compilefast.api"), name)
    raise AttributeError(f"module 'compilefast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
