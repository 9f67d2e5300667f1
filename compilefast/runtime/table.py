"""What depends on the timestep alone, computed for many of a loop's steps in one go.

A pipeline gives its model the scheduler's timesteps in a form of its own, which is guessed. A row is found by
the value that the model is in fact given, so a wrong guess costs time and nothing else.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FORMS: tuple[Callable[[Tensor, torch.dtype], Tensor], ...] = (
    lambda t, dtype: t.to(dtype),
    lambda t, dtype: t.to(dtype) / 1000,
    lambda t, dtype: (t / 1000).to(dtype),
    lambda t, dtype: ((1000 - t) / 1000).to(dtype),
)
_FEWEST_STEPS, _MOST_STEPS = 4, 32


class Table:
    def __init__(self, mark: object) -> None:
        self.mark = mark  # of all else that its rows are made from
        self.is_of_use = True
        self._rows: dict[float, int] = {}
        self._columns: list[Tensor] = []

    def row(
        self, timestep: Tensor, schedule: Any, compute: Callable[[Tensor], list[Tensor]]
    ) -> list[Tensor] | None:
        """What `compute` gives for this timestep, or None if that is better called as it is."""
        value, *others = set(timestep.flatten().tolist())
        if not others and value not in self._rows:
            values = _from_here_on(value, schedule, timestep)
            if len(values) >= _FEWEST_STEPS:
                batch = torch.tensor(values, dtype=timestep.dtype, device=timestep.device)
                self._columns = []  # or two tables would be alive at once
                self._columns = torch.vmap(lambda each: compute(each.expand(timestep.shape)))(batch)
                self._rows = {each: index for index, each in enumerate(values)}
        self.is_of_use = not others and value in self._rows
        return [column[self._rows[value]] for column in self._columns] if self.is_of_use else None


def _from_here_on(value: float, schedule: Any, like: Tensor) -> list[float]:
    """The values that may follow this one, in each form that has it."""
    if not isinstance(schedule, Tensor) or schedule.ndim != 1:
        return []
    found: list[float] = []
    for form in _FORMS:
        values = form(schedule.to(like.device), like.dtype).tolist()
        if value in values:
            found += values[values.index(value) :][:_MOST_STEPS]
    return list(dict.fromkeys(found))
