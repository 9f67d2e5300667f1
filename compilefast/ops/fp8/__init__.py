"""The e4m3 format, and which devices and tensors its kernels take."""

import torch
from torch import Tensor

from compilefast.ops import dispatch

REQUIREMENT = "precision='fp8' needs an NVIDIA GPU of compute capability 8.9 or more (Ada, Hopper)"
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
ALIGNMENT = 16  # values: the kernels take rows of whole 16-byte units


def why_unfit(device: torch.device | None = None) -> str | None:
    """The reason that `device` has no FP8 tensor cores or, given no device, that this machine has none."""
    if device is None:
        reasons = [why_unfit(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
        return None if None in reasons else next(iter(reasons), "this machine has no GPU")
    card = dispatch.card(device)
    if not card.is_nvidia:
        return f"the {device.type} device is no NVIDIA GPU"
    major, minor = card.capability
    return None if card.has_fp8 else f"{device} has compute capability {major}.{minor}"


def runs_kernel(x: Tensor) -> bool:
    """Whether a kernel may write `x` as e4m3."""
    return (
        dispatch.runs_kernel(x)
        and x.element_size() == 2
        and x.shape[-1] % ALIGNMENT == 0
        and dispatch.card(x.device).has_fp8
    )
