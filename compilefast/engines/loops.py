"""Which loop a call of a denoiser belongs to, and which of a step's calls it is.

A loop is a running call of a pipeline, found on the stack. It is kept among that call's local variables, so
it is this thread's alone, and goes when the call does, however that ends. A branch is a place in the code.
A loop also ends where the pipeline takes new timesteps, or goes back in them.

Without a pipeline, the only evidence is a timestep that lies later in the same tensor as the previous one.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from torch import Tensor

from compilefast.engines.role import Role
from compilefast.runtime.loop import Branch, Loop, continues
from compilefast.torch_internals import shares_storage, version_of

_LOCAL = "<compilefast's loops>"  # no variable can have this name


class LoopFinder:
    def __init__(self, role: Role) -> None:
        self._role = role
        self._without_pipeline = threading.local()

    def advance(self, frame: FrameType | None, sample: Any, timestep: Any) -> Branch:
        """The branch of a call that is made in `frame`, at its next step."""
        place = []
        while frame:
            place.append((id(frame.f_code), frame.f_lineno))
            if frame.f_code.co_name == "__call__" and self._role.is_pipeline(
                pipe := frame.f_locals.get("self")
            ):
                loops = frame.f_locals.setdefault(_LOCAL, {})
                if self not in loops or loops[self].is_over(timestep):
                    loops[self] = _PipelineLoop(functools.partial(self._role.timesteps_of, pipe))
                return loops[self].advance_at(tuple(place), (sample, timestep))
            frame = frame.f_back
        latest = self._without_pipeline
        before = getattr(latest, "timestep", None)
        if not continues(before, timestep):
            latest.loop, latest.has_branches = Loop(), _is_same_element(before, timestep)
        latest.timestep, branch = timestep, latest.loop.advance(None)
        if latest.has_branches:  # This may be the prompt's call, after the negative prompt's.
            branch.features = None
        return branch


class _PipelineLoop(Loop):
    def __init__(self, schedule: Callable[[], Any]) -> None:
        super().__init__(schedule)
        self._latest: dict[Hashable, tuple[int, list[Any], Any]] = {}
        self._timesteps, self._timestep = schedule(), None

    def is_over(self, timestep: Any) -> bool:
        """One call of a pipeline may denoise several times, as for each of several pictures."""
        assert self.schedule
        return self.schedule() is not self._timesteps or continues(timestep, self._timestep)

    def advance_at(self, place: Hashable, values: tuple[Any, ...]) -> Branch:
        """One place may call the model for each of several prompts or tiles. The step stays as it is then."""
        turn, before, timestep = self._latest.get(place, (0, [], None))
        self._timestep = values[1]
        now = [(weakref.ref(value), _version(value)) for value in values if isinstance(value, Tensor)]
        is_same_step = any(old[0]() is new[0]() and old[1] == new[1] for old in before for new in now)
        is_same_step |= _is_same_element(timestep, values[1])
        self._latest[place] = (turn := turn + 1 if is_same_step else 0), now, values[1]
        return self.advance((place, turn))


def _is_same_element(first: Any, second: Any) -> bool:
    """Of a tensor of several timesteps. A lone one may be filled anew for each step."""
    return (
        isinstance(first, Tensor)
        and isinstance(second, Tensor)
        and shares_storage(first, second)
        and bool(first.storage_offset() == second.storage_offset())
        and first.untyped_storage().nbytes() > first.element_size() * first.numel()
    )


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)
