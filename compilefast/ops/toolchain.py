"""The one import of Triton, so that every op can be imported where Triton is missing or broken."""

from collections.abc import Callable
from typing import Any

# Gluon, Triton's language for explicit warps and barriers, is experimental, and a changed barrier could
# hang a kernel. So it is used only in the releases whose generated code has been checked.
_GLUON_RELEASES = ("3.6.", "3.8.")

try:
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.tools.tensor_descriptor import TensorDescriptor

    IMPORT_FAILURE = None
    INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
except Exception as error:  # A broken install can raise anything. `why_no_kernels` reports it.
    triton = tl = gdc_launch_dependents = gdc_wait = TensorDescriptor = None
    IMPORT_FAILURE = f"Triton cannot be imported ({type(error).__name__}: {error})"
    INTERPRETED = False

try:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

    sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
    HAS_GLUON = triton.__version__.startswith(_GLUON_RELEASES)
except Exception:  # The other kernels do without it.
    gluon = gl = hopper = GluonDescriptor = sync_warps = None
    HAS_GLUON = False

__all__ = [
    "HAS_GLUON",
    "IMPORT_FAILURE",
    "INTERPRETED",
    "GluonDescriptor",
    "TensorDescriptor",
    "constexpr_function",
    "gdc_launch_dependents",
    "gdc_wait",
    "gl",
    "gluon_jit",
    "hopper",
    "jit",
    "sync_warps",
    "tl",
]


def jit(function: Callable[..., Any]) -> Any:
    """`triton.jit`, except that no value of a `tl.int32` or `tl.int64` parameter causes a compilation."""
    return function if IMPORT_FAILURE else triton.jit(function, do_not_specialize=_sizes(function))


def gluon_jit(function: Callable[..., Any]) -> Any:
    """`jit` for Gluon. Triton's interpreter runs it as Triton, given stand-ins for `gl` and `hopper`."""
    if INTERPRETED or not HAS_GLUON:
        return jit(function)
    return gluon.jit(function, do_not_specialize=_sizes(function))


def constexpr_function(function: Callable[..., Any]) -> Any:
    """Plain Python that a kernel calls while it is compiled."""
    return triton.constexpr_function(function) if HAS_GLUON else function


def _sizes(function: Callable[..., Any]) -> list[str]:
    return [name for name, kind in function.__annotations__.items() if kind in ("tl.int32", "tl.int64")]
