"""The ways to run a pipeline that the harness compares, and the set-ups that come before them all.

`worker.recipes` and `worker.setups` apply them.
"""

import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from compilefast.bench.errors import BadInput, choose

EAGER = "eager"
STOCK = "torch-compile"
FUSED = "fused"
FUSED_FP8 = "fused-fp8"
FUSED_CACHED = "fused-cached"
FUSED_PORTABLE = "fused-portable"
_RECIPES = "compilefast.bench.worker.recipes"
COMPILEFAST = f"{_RECIPES}:with_compilefast"
_TORCH_COMPILE = f"{_RECIPES}:with_torch_compile"
XFORMERS = f"{_RECIPES}:with_xformers"
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+")

Startup = Literal["none", "seconds", "minutes"]


@dataclass(frozen=True)
class Variant:
    """`function(pipeline, **options)` changes a pipeline in place, or returns another to use."""

    name: str
    function: str
    options: dict[str, Any] = field(default_factory=dict)
    startup: Startup = "seconds"  # how long it compiles, which decides when it is started
    description: str = ""
    lossy: bool = False  # its user has declared that it changes the image
    memory_limit: float | None = None  # wins over the workload's
    ranks: int = 1
    is_rehearsal: bool = False  # one process runs rank 0's share

    @property
    def processes(self) -> int:
        return 1 if self.is_rehearsal else self.ranks

    @property
    def is_fp8(self) -> bool:
        return asks_for_fp8(self.function, self.options)


def asks_for_fp8(function: object, options: object) -> bool:
    return function == COMPILEFAST and isinstance(options, dict) and options.get("precision") == "fp8"


def compile_options(options: dict[str, Any]) -> dict[str, Any]:
    """Suites and result files hold a split as a table. This imports torch."""
    from compilefast.parallel.degrees import Parallel

    split = options.get("parallel")
    return options | {"parallel": Parallel(**split)} if isinstance(split, dict) else options


def compilefast_variant(
    name: str, options: dict[str, Any], description: str = "", lossy: bool = False
) -> Variant:
    startup: Startup = "minutes" if options.get("engine") == "inductor" else "seconds"
    return Variant(name, COMPILEFAST, options, startup, description, lossy)


def _stock_variant(name: str, mode: str, remark: str = "") -> Variant:
    return Variant(
        name, _TORCH_COMPILE, {"mode": mode}, "minutes", f"torch.compile, NHWC, {mode} mode{remark}"
    )


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant(EAGER, f"{_RECIPES}:unchanged", {}, "none", "diffusers as it comes"),
        Variant("xformers", XFORMERS, {}, "none", "eager with xformers' attention"),
        _stock_variant(STOCK, "reduce-overhead", "; the peer that tables call stock"),
        _stock_variant("torch-compile-default", "default"),
        _stock_variant("max-autotune", "max-autotune", "; compiles for over 15 minutes"),
        compilefast_variant("inductor", {"engine": "inductor"}, "compilefast's Inductor engine"),
        compilefast_variant(FUSED, {"engine": "fused"}, "compilefast's own engine"),
        compilefast_variant(
            FUSED_FP8, {"engine": "fused", "precision": "fp8"}, "the same in FP8, which changes the image"
        ),
        compilefast_variant(
            FUSED_PORTABLE,
            {"engine": "fused", "disable": ["hopper_kernels"]},
            "fused with no kernel that needs a Hopper card",
        ),
        compilefast_variant(
            FUSED_CACHED,
            {"engine": "fused", "step_cache": 3},
            "a UNet's deep blocks at every third step",
            True,
        ),
    )
}
OFFLOADS = {
    "model-offload": "each model is on the GPU only while it is needed",
    "sequential-offload": "each layer is on the GPU only while it runs",
    "group-offload": "each block is fetched on a second stream, while the one before it runs",
}
SETUPS = OFFLOADS | {
    "fp8-casting": "the denoiser's weights are stored in FP8, and widened layer by layer",
    "first-block-cache": "diffusers' cache, which skips a transformer's other blocks at some steps",
    "hook": "a forward hook on the denoiser's middle block",
    "processor": "a custom attention processor on every cross-attention",
}


def for_changing_sizes(variant: Variant) -> Variant:
    """Static shapes would have stock compile at every size. Torch's default turns dynamic at the second."""
    if variant.function != _TORCH_COMPILE:
        return variant
    return replace(variant, options={"dynamic": None} | variant.options)


def find(name: object, defined: dict[str, Variant]) -> Variant:
    """A built-in variant, one that a suite defines, or a user's ``package.module:function``."""
    if isinstance(name, str) and ":" in name and name not in defined:
        return Variant(name.strip(), checked_function(name))
    known = VARIANTS | defined
    try:
        return known[choose("variant", name, known)]
    except BadInput as error:
        raise BadInput(f"{error}, or package.module:function") from error


def checked_setup(name: object) -> str:
    return checked_function(name, "set-up", SETUPS) if ":" in str(name) else choose("set-up", name, SETUPS)


def setup_function(name: str) -> str:
    return f"compilefast.bench.worker.setups:{name.replace('-', '_')}" if name in SETUPS else name


def checked_function(path: object, what: str = "variant", built_in: Iterable[str] = VARIANTS) -> str:
    if not isinstance(path, str) or not _FUNCTION.fullmatch(path.strip()):
        raise BadInput(f"{path!r} does not name a function; the valid form is package.module:function")
    # Only the worker imports it: it may start CUDA, or crash.
    package = re.split(r"[.:]", path.strip())[0]
    if package == "__main__" or importlib.util.find_spec(package) is None:
        raise BadInput(
            f"cannot find the module {package!r} of the {what} {path!r}; install it, run from its folder, "
            f"or choose from: {', '.join(built_in)}"
        )
    return path.strip()


def why_unavailable(variant: Variant, device: str) -> str | None:
    if variant.memory_limit and device != "cuda":
        return "memory_limit caps a GPU's memory, and this run is on the CPU"
    if variant.is_fp8 and device != "cuda":
        return "FP8 needs an NVIDIA GPU of compute capability 8.9 or newer"
    if variant.function == XFORMERS and device != "cuda":
        return "xformers needs a CUDA device"
    if variant.function == XFORMERS and importlib.util.find_spec("xformers") is None:
        return "xformers is not installed: pip install 'compilefast[xformers]'"
    return None
