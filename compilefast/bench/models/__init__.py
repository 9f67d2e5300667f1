"""The benchmark's pipelines.

pipe = build("sdxl", device="cuda", dtype=torch.float16)
image = pipe(**call_kwargs("sdxl", device="cuda")).images[0]
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compilefast.bench.models.pipelines import build, call_kwargs, pipelines_of

__all__ = ["build", "call_kwargs", "pipelines_of"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `catalog` and `checkpoints` need no torch.
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.pipelines"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
