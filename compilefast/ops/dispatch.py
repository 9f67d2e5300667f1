"""Whether an op runs its kernel or its reference."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

_references_only = ContextVar("references_only", default=False)


@contextlib.contextmanager
def references_only() -> Iterator[None]:
    """Make every op run its PyTorch reference, in this thread or task."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


def why_no_kernels(device: torch.device) -> str | None:
    return None if device.type == "cuda" else "Triton kernels need a CUDA device"
