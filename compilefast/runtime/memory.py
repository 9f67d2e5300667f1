"""The budget for derived weights, and what gives way when the GPU's memory runs out."""

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from compilefast.locks import ProcessLock

Value = TypeVar("Value")

_WORKING_BYTES = 4 * 2**30


class Tenant(Protocol):
    lock: ProcessLock

    def derived_bytes(self, device: torch.device) -> int: ...
    def holds_memory(self, device: torch.device) -> bool: ...
    def give_way(self, device: torch.device) -> None: ...


tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()


def budget_by_rule(weights: Iterable[Tensor], device: torch.device | None, fp8: bool = False) -> float:
    """A third of what is left beside twice the model: the rest of a pipeline takes about as much again.

    FP8 gains by every byte, so it takes all but half the model again, for the text encoders, and the room
    in which an image is computed.

    Free memory plays no part, so that one seed keeps giving one image on one kind of card.
    """
    if device is None:
        return math.inf
    total: float = torch.cuda.get_device_properties(device).total_memory
    if torch.cuda.get_allocator_backend() == "native":
        total *= torch.cuda.get_per_process_memory_fraction(device)
    model = sum(weight.nbytes for weight in weights)
    usual = max(0, total - 2 * model) // 3
    return max(usual, total - 1.5 * model - _WORKING_BYTES) if fp8 else usual


def can_step_down(device: torch.device) -> bool:
    return any(tenant.derived_bytes(device) for tenant in list(tenants))


def make_room(device: torch.device) -> bool:
    """Have the module with the most derived weights give way, unless another thread is using it."""
    holders = [tenant for tenant in list(tenants) if tenant.holds_memory(device)]
    for tenant in sorted(holders, key=lambda tenant: tenant.derived_bytes(device), reverse=True):
        if (lock := tenant.lock()).acquire(blocking=False):
            try:
                tenant.give_way(device)
            finally:
                lock.release()
            torch.cuda.empty_cache()
            return True
    return False


def with_room(function: Callable[[], Value], tensors: list[Tensor], may_retry: Callable[[], bool]) -> Value:
    """Call `function`, and again after each time that memory ran out and some could be given up."""
    while True:
        try:
            return function()
        except torch.OutOfMemoryError as error:
            device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
            if device is None or not may_retry():
                raise
            message = str(error)
        # Outside the handler, whose traceback keeps the failed attempt's memory.
        if not make_room(device):
            raise torch.OutOfMemoryError(message)
