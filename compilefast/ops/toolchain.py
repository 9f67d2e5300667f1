"""The one import of Triton, so that every op can be imported where Triton is missing or broken."""

from collections.abc import Callable
from typing import Any

from compilefast.errors import is_ours

try:
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.tools.tensor_descriptor import TensorDescriptor

    RELEASE = triton.__version__
    IMPORT_FAILURE = None
    INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
except Exception as error:  # A broken install can raise anything. `why_no_kernels` reports it.
    if not is_ours(error):
        raise
    RELEASE = ""
    triton = tl = gdc_launch_dependents = gdc_wait = TensorDescriptor = None
    IMPORT_FAILURE = f"Triton cannot be imported ({type(error).__name__}: {error})"
    INTERPRETED = False

try:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

    # Each by its newer name, or by the one that it had in Triton 3.6.
    sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
    tma_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
    tma_store = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global
    GLUON_FAILURE = None
except Exception as error:  # The other kernels do without it. `kernels_off` reports it.
    if not is_ours(error):
        raise
    gluon = gl = hopper = GluonDescriptor = sync_warps = tma_load = tma_store = None
    GLUON_FAILURE = f"Triton's Gluon language cannot be imported ({type(error).__name__}: {error})"

# Whether the GPU tests have run on this release. Gluon is experimental, so on others see `trials.py`.
IS_TESTED_RELEASE = RELEASE.startswith("3.6.")

__all__ = [
    "GLUON_FAILURE",
    "IMPORT_FAILURE",
    "INTERPRETED",
    "IS_TESTED_RELEASE",
    "RELEASE",
    "GluonDescriptor",
    "TensorDescriptor",
    "build_driver",
    "constexpr_function",
    "gdc_launch_dependents",
    "gdc_wait",
    "gl",
    "gluon_jit",
    "hash_triton",
    "hopper",
    "jit",
    "sync_warps",
    "tl",
    "tma_load",
    "tma_store",
    "triton",
]


def jit(function: Callable[..., Any]) -> Any:
    """`triton.jit`, except that no value of a `tl.int32` or `tl.int64` parameter causes a compilation."""
    return function if IMPORT_FAILURE else triton.jit(function, do_not_specialize=_sizes(function))


def gluon_jit(function: Callable[..., Any]) -> Any:
    """`jit` for Gluon. Triton's interpreter runs it as Triton, given stand-ins for `gl` and `hopper`."""
    if INTERPRETED or GLUON_FAILURE:
        return jit(function)
    return gluon.jit(function, do_not_specialize=_sizes(function))


def constexpr_function(function: Callable[..., Any]) -> Any:
    """Plain Python that a kernel calls while it is compiled."""
    return function if GLUON_FAILURE else triton.constexpr_function(function)


def hash_triton() -> None:
    """Triton keys its cache by its own files, which takes half a second before a process's first kernel."""
    triton.runtime.cache.triton_key()


def build_driver() -> None:
    """With an empty cache, that takes the C compiler as long."""
    triton.runtime.driver.active.get_current_target()


def _sizes(function: Callable[..., Any]) -> list[str]:
    return [name for name, kind in function.__annotations__.items() if kind in ("tl.int32", "tl.int64")]
