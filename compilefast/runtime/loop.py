"""One denoising loop of one model, and all that lives no longer than it does.

A write through `.data` moves no version counter, so nothing derived from weights is trusted beyond a loop.
Within one, a *mark* stands for a value: whatever was made under the same marks still holds.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from compilefast.runtime.call import Call
from compilefast.runtime.program import Program
from compilefast.runtime.table import Table
from compilefast.runtime.weights import Weights
from compilefast.torch_internals import shares_storage, version_of


class Marks:
    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[Any, object, Any]] = {}

    def of(self, name: Hashable, state: Any, held: Any = None) -> tuple[object, bool]:
        """The mark for `name`, and whether it had it before. A `state` of None proves nothing.

        `held` is kept, so that nothing else can take the addresses in `state`.
        """
        before, mark, _ = self._latest.get(name, (None, None, None))
        is_same = state is not None and state == before
        self._latest[name] = state, (mark := mark if is_same else object()), held
        return mark, is_same

    def forget(self, name: Hashable) -> None:
        self._latest.pop(name, None)


@dataclass(eq=False)
class Branch:
    """One of a step's calls of the model, through all steps: the one with the negative prompt, say."""

    number: int = 0
    step: int = 0
    weights: Marks = field(default_factory=Marks)  # all of a loop's branches share these
    conditioning: Marks = field(default_factory=Marks)
    features: tuple[Program, Tensor] | None = None  # the step cache
    schedule: Callable[[], Any] | None = None  # gives the loop's timesteps
    table: Table | None = None

    def doubt(self, owner: Hashable) -> None:
        """Someone's own code runs within the call, and may have written to anything in any way."""
        self.weights.forget(owner)
        self.conditioning = Marks()

    def mark_weights(self, owner: Hashable, weights: Weights, scales: bytes) -> tuple[object, bool]:
        versions = weights.versions()
        return self.weights.of(owner, None if versions is None else (weakref.ref(weights), versions, scales))

    def mark_conditioning(self, call: Call) -> dict[int, object]:
        return {
            index: self.conditioning.of(index, _state(call.tensors[index]), call.tensors[index].detach())[0]
            for index in call.conditioning
        }


class Loop:
    def __init__(self, schedule: Callable[[], Any] | None = None) -> None:
        self.schedule = schedule
        self._weights = Marks()
        self._branches: dict[Hashable, Branch] = {}

    def advance(self, name: Hashable) -> Branch:
        """The branch of that name, at its next step."""
        if name not in self._branches:
            self._branches[name] = Branch(len(self._branches), -1, self._weights, schedule=self.schedule)
        self._branches[name].step += 1
        return self._branches[name]


def continues(before: Any, timestep: Any) -> bool:
    """Whether a timestep lies later in the same tensor as the one `before`."""
    return (
        isinstance(before, Tensor)
        and isinstance(timestep, Tensor)
        and shares_storage(timestep, before)
        and bool(timestep.storage_offset() > before.storage_offset())
    )


def _state(tensor: Tensor) -> Any:
    """Inference tensors do not count their writes."""
    if tensor.is_inference():
        return None
    return (
        id(tensor.untyped_storage()),
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        version_of(tensor),
    )
