"""Whether an op runs its kernel or its reference, and how a kernel is launched."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilefast.errors import is_ours
from compilefast.ops.compilers.sources import settle_key
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import GLUON_FAILURE, IMPORT_FAILURE, INTERPRETED, jit, tl

# Programmatic dependent launch, on Hopper: a kernel is scheduled while the one before it still runs.
DEPENDENT_LAUNCH = True

# Triton's interpreter has no bfloat16 arithmetic.
_DTYPES = (torch.float16, torch.float32) if INTERPRETED else (torch.float16, torch.bfloat16, torch.float32)
_references_only = ContextVar("references_only", default=False)
_allows_hopper = ContextVar("allows_hopper", default=True)
_diversion: ContextVar[Callable[..., None] | None] = ContextVar("diversion", default=None)
_wants_every_variant = ContextVar("wants_every_variant", default=False)
_behind_meta: ContextVar[torch.device | None] = ContextVar("behind_meta", default=None)


class Card(NamedTuple):
    """What a device can do. Nothing else in the package reads a compute capability."""

    capability: tuple[int, int]
    multiprocessors: int

    @property
    def is_nvidia(self) -> bool:
        return self != NO_CARD

    @property
    def shared_memory(self) -> int:
        """The most bytes that one program can have. A card that is not listed counts as the smallest."""
        return 1024 * _SHARED_KIB.get(self.capability, 99)

    @property
    def has_async_copies(self) -> bool:
        """Ampere's, with its bf16 tensor cores: the least that any kernel needs."""
        return self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_warpgroup_mma(self) -> bool:
        """Hopper's matrix instructions, with TMA to feed them. Later cards have others."""
        return self.capability[0] == 9

    @property
    def multiplies_by_warps(self) -> bool:
        """Whether Ampere's matrix instructions are still its fastest, as on every RTX card."""
        return self.capability[0] in (8, 12)

    @property
    def launches_dependents(self) -> bool:
        """Later cards can too, but the kernels have not been run that way on one."""
        return self.capability[0] == 9


NO_CARD = Card((0, 0), 0)
_ADA = (8, 9)
# RTX 30, 40 and 50 cards have 99.
_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
_INTERPRETER = Card((9, 0), 4)  # It takes Hopper's paths, with small grids.


class GluonKernel(StrEnum):
    SELF_ATTENTION = "self-attention"
    FP8_MATMUL = "FP8 matrix product"
    CROSS_ATTENTION = "cross-attention"


class PlainKernel(StrEnum):
    """The products in plain Triton, which other cards take in place of Hopper's."""

    CONVOLUTION = "plain convolution"
    GEGLU = "plain GEGLU product"
    FP8_CONVOLUTION = "plain FP8 convolution"
    FP8_MATMUL = "plain FP8 matrix product"


KernelOnTrial = GluonKernel | PlainKernel
EVERY_KERNEL = "every kernel"

_turned_off: dict[tuple[KernelOnTrial, torch.device], str] = {}
_probed: dict[torch.device, str | None] = {}


def card(device: torch.device) -> Card:
    device = _real(device)
    if device.type == "cuda" and not torch.version.hip:
        found = _nvidia_card(_with_index(device))
    else:
        found = _INTERPRETER if INTERPRETED and device.type == "cpu" else NO_CARD
    return found._replace(capability=_ADA) if found.has_warpgroup_mma and not _allows_hopper.get() else found


@functools.cache
def _nvidia_card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.multi_processor_count)


def _real(device: torch.device) -> torch.device:
    return (device.type == "meta" and _behind_meta.get()) or device


def _with_index(device: torch.device) -> torch.device:
    """A bare "cuda" means whichever GPU is current, so nothing may be remembered under that name."""
    is_bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_bare else device


@contextlib.contextmanager
def references_only() -> Iterator[None]:
    """Make every op run its PyTorch reference, in this thread or task."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


@contextlib.contextmanager
def hopper_kernels(allowed: bool) -> Iterator[None]:
    """Unless `allowed`, a Hopper passes for an Ada card, in this thread or task."""
    token = _allows_hopper.set(allowed)
    try:
        yield
    finally:
        _allows_hopper.reset(token)


def allows_hopper_kernels() -> bool:
    return _allows_hopper.get()


@contextlib.contextmanager
def meta_standing_for(device: torch.device) -> Iterator[None]:
    """Have passes and ops choose for meta tensors as for those of `device`, in this thread or task."""
    token = _behind_meta.set(device)
    try:
        yield
    finally:
        _behind_meta.reset(token)


@contextlib.contextmanager
def launches_diverted(receiver: Callable[..., None], every_variant: bool = True) -> Iterator[None]:
    """Hand each GPU launch to `receiver(kernel, device, args, options)` in place of running it."""
    tokens = _diversion.set(receiver), _wants_every_variant.set(every_variant)
    try:
        yield
    finally:
        _diversion.reset(tokens[0])
        _wants_every_variant.reset(tokens[1])


def is_diverted() -> bool:
    return _diversion.get() is not None


def is_precompiling() -> bool:
    """Whether an op whose kernel depends on the size is to ask for every variant. Launches are diverted."""
    return _wants_every_variant.get()


def why_no_kernels(device: torch.device) -> str | None:
    """The reason that ops run their references on this device, or None if they run their kernels."""
    if _real(device) != device:  # nothing will be launched, so it need not wait for the probe
        return None
    device = _with_index(device)
    if device not in _probed:
        _probed[device] = _probe(device)
    return _probed[device]


def is_probed(device: torch.device) -> bool:
    return _with_index(device) in _probed


def kernels_off(device: torch.device) -> dict[str, str]:
    """The kernels that are off although the device could run them, with reasons. Launches nothing."""
    device = _with_index(device)
    if card(device).has_async_copies and (reason := IMPORT_FAILURE or _probed.get(device)):
        return {EVERY_KERNEL: reason}
    kernels = GluonKernel if card(device).has_warpgroup_mma else PlainKernel
    return {kernel.value: reason for kernel in kernels if (reason := why_off(kernel, device))}


def why_off(kernel: KernelOnTrial, device: torch.device) -> str | None:
    if GLUON_FAILURE and isinstance(kernel, GluonKernel):
        return GLUON_FAILURE
    return _turned_off.get((kernel, _with_index(device)))


def turn_off(kernel: KernelOnTrial, device: torch.device, reason: str) -> None:
    _turned_off[kernel, _with_index(device)] = reason


def _probe(device: torch.device) -> str | None:
    if device.type == "cuda" and IMPORT_FAILURE:
        return IMPORT_FAILURE
    if not card(device).is_nvidia:
        return f"the Triton kernels need an NVIDIA GPU, and {device} is not one"
    if not card(device).has_async_copies:
        major, minor = card(device).capability
        return f"the GPU is too old: compute capability {major}.{minor}, and the kernels need 8.0"
    try:
        # The probe takes no memory, so a card that is full for a moment is not written off.
        launch(_probe_kernel, (1,), device, 0)
    except Exception as error:
        if not is_ours(error):
            raise
        if isinstance(error, OSError):
            return f"Triton cannot use its cache folder (see TRITON_CACHE_DIR) or its compilers: {error}"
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
    receiver = _diversion.get()
    device = _real(device) if receiver else device
    if device.type != "cuda":
        kernel[grid](*args, PDL=False, **options)
        return
    options.update(launch_options(device))
    if receiver:
        receiver(kernel, device, args, options)
        return
    settle_key(kernel)
    with torch.cuda.device(device):
        kernel[grid](*args, **options)


def launch_options(device: torch.device) -> dict[str, bool]:
    dependent = DEPENDENT_LAUNCH and card(device).launches_dependents
    # The kernels count on multiply-adds, which Triton 3.9 warns will no longer be its default.
    return {"PDL": dependent, "launch_pdl": dependent, "enable_fp_fusion": True}
