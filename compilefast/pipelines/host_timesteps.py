"""Give a scheduler's `step` its timestep on the host, where the tables that it indexes are.

With the timestep on the GPU, PNDM and DDIM wait for the UNet several times a step, and the GPU then
idles until the next launch. The arithmetic is the same either way.
"""

from typing import Any

from torch import Tensor

from compilefast.pipelines.components import is_diffusers_own
from compilefast.pipelines.stand_in import StandIn
from compilefast.runtime.capture import caller_is_capturing
from compilefast.runtime.loop import continues
from compilefast.torch_internals import shares_storage, version_of


class _Step(StandIn):
    method = "step"

    def __init__(self, scheduler: Any) -> None:
        super().__init__(lambda: scheduler)
        self._latest: Tensor | None = None
        self._values: dict[int, Tensor] = {}  # by storage offset
        self._version: int | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1:
            args = (args[0], self._on_host(args[1]), *args[2:])
        return type(self.owner()).step(self.owner(), *args, **kwargs)

    def expect(self, timestep: Tensor) -> None:
        """Called before the model is launched, when reading a new loop's timesteps waits for nothing."""
        is_same_loop = timestep is self._latest or continues(self._latest, timestep)
        if not is_same_loop or version_of(timestep) != self._version:
            timesteps = self.owner().timesteps
            first, stride = timesteps.storage_offset(), timesteps.stride(0)
            self._values = {first + index * stride: value for index, value in enumerate(timesteps.cpu())}
        self._latest, self._version = timestep, version_of(timestep)

    def _on_host(self, timestep: Any) -> Any:
        if self._latest is None or timestep is not self._latest or version_of(timestep) != self._version:
            return timestep
        return self._values.get(int(timestep.storage_offset()), timestep)


def install_on(scheduler: Any) -> None:
    # These only index tables on the host by the timestep.
    if is_diffusers_own(scheduler, "DDIMScheduler", "PNDMScheduler") and _Step.fits(scheduler):
        _Step(scheduler).install()


def expect_step(scheduler: Any, timestep: Any) -> None:
    """A model is about to run at `timestep`, which may be one of this scheduler's."""
    timesteps = getattr(scheduler, "timesteps", None)
    if (
        isinstance(timestep, Tensor)
        and isinstance(timesteps, Tensor)
        and (timestep.ndim, timesteps.ndim, timestep.dtype) == (0, 1, timesteps.dtype)
        and shares_storage(timestep, timesteps)
        and not timestep.is_inference()  # nothing would tell of a write to it
        and not caller_is_capturing()
    ):
        install_on(scheduler)  # it may have been swapped in since `compile`
        if step := _Step.found_on(scheduler):
            step.expect(timestep)


def remove_from(scheduler: Any) -> None:
    _Step.remove_from(scheduler)
