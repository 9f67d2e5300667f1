"""The one import of Triton, so that every op can be imported where Triton is missing or broken."""

from collections.abc import Callable
from typing import Any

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

__all__ = [
    "IMPORT_FAILURE",
    "INTERPRETED",
    "TensorDescriptor",
    "gdc_launch_dependents",
    "gdc_wait",
    "jit",
    "tl",
]


def jit(function: Callable[..., Any]) -> Any:
    """`triton.jit`, except that no value of a `tl.int32` or `tl.int64` parameter causes a compilation."""
    if IMPORT_FAILURE:
        return function
    sizes = [name for name, kind in function.__annotations__.items() if kind in ("tl.int32", "tl.int64")]
    return triton.jit(function, do_not_specialize=sizes)
