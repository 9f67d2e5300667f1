"""Python numbers as tensors, for arguments that would otherwise cost a compile for each value."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compilefast.engines.role import Number, Role
from compilefast.runtime.capture import caller_is_capturing


class Numbers:
    """A scale keeps its tensor while its value lasts, and so counts as unchanged conditioning."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._latest: dict[Hashable, tuple[Any, Tensor]] = {}

    def as_tensors(self, named: dict[str, Any], first: Any) -> dict[str, Any]:
        """They go where the `first` argument is, or its first item."""
        sample = first[0] if type(first) is list and first else first
        if not isinstance(sample, Tensor) or not sample.is_floating_point():
            return {}
        replacements: dict[str, Any] = {}
        for number in self._role.numbers:
            if number.one_for_each:
                tensors = self._convert_each(
                    number, named.get(number.name), named.get(number.one_for_each), sample
                )
                replacements |= {number.name: tensors} if tensors else {}
            elif (tensor := self._convert(number, named.get(number.name), sample)) is not None:
                replacements[number.name] = tensor
        return replacements

    def _convert_each(self, number: Number, value: Any, others: Any, sample: Tensor) -> list[Any] | None:
        """A list of numbers, or one float that stands for as many as there are `others`."""
        values = [value] * len(others) if isinstance(value, float) and type(others) is list else value
        if type(values) is not list:
            return None
        tensors = [self._convert(number, item, sample, index) for index, item in enumerate(values)]
        return tensors if all(each is not None for each in tensors) else None

    def _convert(self, number: Number, value: Any, sample: Tensor, index: int = 0) -> Tensor | None:
        is_timestep = number.name == self._role.timestep
        if isinstance(value, Tensor) and value.ndim == 0 and value.is_cpu and not sample.is_cpu:
            dtype, value = value.dtype, value.item()
        elif isinstance(value, number.kinds) or (not is_timestep and isinstance(value, np.number)):
            value = value.item() if isinstance(value, np.number) else value
            dtype = torch.float64 if isinstance(value, float) else torch.int64
        else:
            return None
        return self._tensor(
            (number.name, index), value, dtype if is_timestep else sample.dtype, sample.device
        )

    def _tensor(self, name: Hashable, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        if caller_is_capturing():  # a kept one would be filled only by the caller's replays
            return torch.full((), value, dtype=dtype, device=device)
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        key = (value, dtype, device, torch.is_inference_mode_enabled(), stream)
        latest = self._latest.get(name)
        if latest is None or latest[0] != key:
            # A fill, because a copy from the host would wait for the GPU.
            latest = self._latest[name] = key, torch.full((), value, dtype=dtype, device=device)
        return latest[1]
