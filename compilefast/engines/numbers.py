"""Python numbers as tensors, for arguments that would otherwise cost a compile for each value."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from compilefast.engines.role import Role
from compilefast.runtime.capture import caller_is_capturing


class Numbers:
    """A scale keeps its tensor while its value lasts, and so counts as unchanged conditioning."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._latest: dict[str, tuple[Any, Tensor]] = {}

    def as_tensors(self, named: dict[str, Any]) -> dict[str, Tensor]:
        sample = named.get("sample")
        if not isinstance(sample, Tensor):
            return {}
        replacements = {}
        for name, kinds in self._role.numbers:
            value, dtype = named.get(name), None
            if isinstance(value, Tensor) and value.ndim == 0 and value.is_cpu and not sample.is_cpu:
                dtype, value = value.dtype, value.item()
            elif isinstance(value, kinds) or (name != self._role.timestep and isinstance(value, np.number)):
                value = value.item() if isinstance(value, np.number) else value
                dtype = torch.float64 if isinstance(value, float) else torch.int64
            if dtype is not None:
                dtype = dtype if name == self._role.timestep else sample.dtype
                replacements[name] = self._tensor(name, value, dtype, sample.device)
        return replacements

    def _tensor(self, name: str, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        if caller_is_capturing():  # a kept one would be filled only by the caller's replays
            return torch.full((), value, dtype=dtype, device=device)
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        key = (value, dtype, device, torch.is_inference_mode_enabled(), stream)
        latest = self._latest.get(name)
        if latest is None or latest[0] != key:
            # A fill, because a copy from the host would wait for the GPU.
            latest = self._latest[name] = key, torch.full((), value, dtype=dtype, device=device)
        return latest[1]
