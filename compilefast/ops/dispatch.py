"""Whether an op runs its kernel or its reference, and how a kernel is launched."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import IMPORT_FAILURE, INTERPRETED, jit, tl

# Programmatic dependent launch, on Hopper: a kernel is scheduled while the one before it still runs.
DEPENDENT_LAUNCH = True

# Triton's interpreter has no bfloat16 arithmetic.
_DTYPES = (torch.float16, torch.float32) if INTERPRETED else (torch.float16, torch.bfloat16, torch.float32)
_references_only = ContextVar("references_only", default=False)
_diversion: ContextVar[Callable[..., None] | None] = ContextVar("diversion", default=None)


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card((9, 0), 4)  # The interpreter takes Hopper's paths, with small grids.
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.multi_processor_count)


@contextlib.contextmanager
def references_only() -> Iterator[None]:
    """Make every op run its PyTorch reference, in this thread or task."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


@contextlib.contextmanager
def launches_diverted(receiver: Callable[..., None]) -> Iterator[None]:
    """Hand each GPU launch to `receiver(kernel, device, args, options)` in place of running it."""
    token = _diversion.set(receiver)
    try:
        yield
    finally:
        _diversion.reset(token)


def is_precompiling() -> bool:
    """Whether launches are diverted. An op whose kernel depends on the size then asks for every variant."""
    return _diversion.get() is not None


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    """The reason that ops run their references on this device, or None if they run their kernels."""
    if device.type != "cuda" and not (INTERPRETED and device.type == "cpu"):
        return f"Triton kernels do not run on the {device.type} device"
    if IMPORT_FAILURE:
        return IMPORT_FAILURE
    if device.type == "cuda" and torch.version.hip:
        return "the Triton kernels are written for NVIDIA GPUs"
    try:
        major, minor = card(device).capability
        if major < 8:
            return f"the GPU is too old: compute capability {major}.{minor}, and the kernels need 8.0"
        # The probe takes no memory, so a card that is full for a moment is not written off.
        launch(_probe_kernel, (1,), device, 0)
    except OSError as error:
        return f"Triton cannot use its cache folder (see TRITON_CACHE_DIR) or its compilers: {error}"
    except Exception as error:
        return f"Triton cannot launch a kernel ({type(error).__name__}: {error})"
    return None


@jit
def _probe_kernel(unused: tl.int32, PDL: tl.constexpr) -> None:
    await_inputs(PDL)


def runs_kernel(x: Tensor, *operands: tuple[Tensor | None, tuple[int, ...]]) -> bool:
    """Whether a kernel may take `x` and these (tensor, expected shape) pairs.

    Broadcasting, type promotion and raising on bad input are left to the references.
    """
    dtype, device = x.dtype, x.device
    if dtype not in _DTYPES or x.ndim == 0 or x.numel() == 0 or _references_only.get():
        return False
    for tensor, shape in operands:
        if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype or tensor.device != device):
            return False
    return why_no_kernels(device) is None


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Launch on `device`'s current stream. The kernel calls `await_inputs(PDL)` before it touches memory."""
    if device.type != "cuda":
        kernel[grid](*args, PDL=False, **options)
        return
    dependent = DEPENDENT_LAUNCH and card(device).is_hopper
    options.update(PDL=dependent, launch_pdl=dependent)
    if receiver := _diversion.get():
        receiver(kernel, device, args, options)
        return
    with torch.cuda.device(device.index):
        kernel[grid](*args, **options)
