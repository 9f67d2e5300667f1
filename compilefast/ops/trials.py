"""A kernel that we have not run in this setting is compared with its reference before it is trusted.

That goes for the Gluon kernels on an untested Triton release, and always for the plain products. A trial
judges results and never times, so one seed keeps giving one image.

Each variant of a kernel is a compilation of its own, so each is tried at its first use on each device.
One failure turns the whole kernel off there.
"""

from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from compilefast.errors import is_ours, reason_of
from compilefast.ops import dispatch, toolchain
from compilefast.ops.dispatch import GluonKernel, KernelOnTrial

MULTIPROCESSORS = 2  # A trial uses so few that each takes several pieces of work, even of a small input.


class Outcome(NamedTuple):
    found: Tensor
    expected: Tensor  # from the reference, on the CPU
    tolerance: float = 0.02  # for a row's relative error; bf16's rounding alone gives a tenth of this


Trial = Callable[..., Iterable[Outcome]]  # of a device and a variant

_passed: set[tuple[Hashable, ...]] = set()
_is_running = ContextVar("is_running", default=False)


def admits(kernel: KernelOnTrial, device: torch.device, trial: Trial, *variant: Hashable) -> bool:
    """Whether this variant may be launched now. If that is not known yet, `trial` finds out."""
    is_gluon = isinstance(kernel, GluonKernel)
    if (is_gluon and not dispatch.card(device).has_warpgroup_mma) or dispatch.why_off(kernel, device):
        return False
    key = (kernel, device, *variant)
    if (is_gluon and toolchain.IS_TESTED_RELEASE) or device.type != "cuda" or key in _passed:
        return True
    if _is_capturing(device):
        return False
    token = _is_running.set(True)
    try:
        outcomes = list(trial(device, *variant))
        if dispatch.is_diverted():  # Nothing ran: the trial has only asked for its kernels.
            return True
        failure = why_wrong(outcomes)
    except Exception as error:
        if not is_ours(error) or isinstance(error, torch.OutOfMemoryError):
            raise
        failure = reason_of(_first_cause(error))
    finally:
        _is_running.reset(token)
    if failure:
        dispatch.turn_off(kernel, device, f"it failed its check on Triton {toolchain.RELEASE} ({failure})")
        return False
    _passed.add(key)
    return True


def is_running() -> bool:
    return _is_running.get()


def why_wrong(outcomes: Iterable[Outcome]) -> str | None:
    for found, expected, tolerance in outcomes:
        difference = found.cpu().double() - expected
        error = (difference.norm(dim=-1) / expected.norm(dim=-1)).max().item()
        if not error <= tolerance:  # NaN fails too.
            return f"its result is off by {error:.2g} of the reference's"
    return None


def random_operands(*shapes: tuple[int, ...]) -> list[Tensor]:
    """The same at every call, on the CPU. The default generator is left alone."""
    generator = torch.Generator("cpu").manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _first_cause(error: Exception) -> Exception:
    """Triton wraps a compile error once for each function that it was in."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error
