"""The modes and switches of the process that choose a call's code or kernels."""

import operator
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from compilefast.errors import NotInference
from compilefast.torch_internals import function_modes, has_global_hooks, is_being_traced, kernel_switches


def require_plain_inference(tensors: Iterable[Tensor]) -> None:
    """Refuse a call from which more is expected than its result."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise NotInference("gradients are needed (call it under torch.no_grad())")
    if has_global_hooks():
        raise NotInference("a global forward hook is registered")
    if is_being_traced():
        raise NotInference("the call is being traced or transformed")
    for mode in function_modes():
        if not isinstance(mode, torch.device):
            raise NotInference(f"a torch function mode is active ({type(mode).__qualname__})")


def switches() -> tuple[tuple[str, Hashable], ...]:
    autocast = [torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) for k in ("cuda", "cpu")]
    devices = [mode for mode in function_modes() if isinstance(mode, torch.device)]
    getters = kernel_switches()
    return (
        ("autocast", tuple(autocast)),
        ("the default dtype", torch.get_default_dtype()),
        ("the default device", tuple(devices)),
        *zip(getters, map(operator.call, getters.values()), strict=True),
    )


def modes() -> Hashable:
    """All that a call has to leave as it found it."""
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), switches()
