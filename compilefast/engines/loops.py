"""Which loop a call of a denoiser belongs to, and which of a step's calls it is.

A loop is a running call of a pipeline, found on the stack. It is kept among that call's local variables, so
it is this thread's alone, and goes when the call does, however that ends. A branch is a place in the code.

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
from compilefast.torch_internals import version_of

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
                if self not in loops:
                    loops[self] = _PipelineLoop(functools.partial(self._role.timesteps_of, pipe))
                return loops[self].advance_at(tuple(place), (sample, timestep))
            frame = frame.f_back
        latest = self._without_pipeline
        if not continues(getattr(latest, "timestep", None), timestep):
            latest.loop = Loop()
        latest.timestep = timestep
        return latest.loop.advance(None)


class _PipelineLoop(Loop):
    def __init__(self, schedule: Callable[[], Any]) -> None:
        super().__init__(schedule)
        self._latest: dict[Hashable, tuple[int, list[Any]]] = {}

    def advance_at(self, place: Hashable, values: tuple[Any, ...]) -> Branch:
        """One place may call the model for each of several prompts or tiles. The step stays as it is then."""
        turn, before = self._latest.get(place, (0, []))
        now = [(weakref.ref(value), _version(value)) for value in values if isinstance(value, Tensor)]
        is_same_step = any(old[0]() is new[0]() and old[1] == new[1] for old in before for new in now)
        self._latest[place] = (turn := turn + 1 if is_same_step else 0), now
        return self.advance((place, turn))


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)
