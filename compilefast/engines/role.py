"""What an engine has to be told about a module. The defaults suit one of which nothing is known."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Role:
    timestep: str | None = None  # the argument that a denoising loop walks along
    conditioning: frozenset[str] = frozenset()
    # Numbers that change from call to call, and that `forward` takes as tensors just as well.
    numbers: tuple[tuple[str, tuple[type, ...]], ...] = ()
    late: frozenset[str] = frozenset()  # what a ControlNet delivers
    feeds_unet: bool = False
    is_vae_half: bool = False
    bookkeeping: tuple[str, ...] = ()  # attributes of its layers that no `forward` reads

    def why_unsupported(self, layer: nn.Module) -> str | None:
        """A reason, in the user's terms, to leave a module with this layer alone."""
        return None

    def prepare(self, module: nn.Module, kwargs: dict[str, Any]) -> None:
        """Do the one-off work on `module` that this call would begin with."""

    def while_recorded(self, module: nn.Module, classes: Collection[type]) -> AbstractContextManager[Any]:
        return nullcontext()

    def passes(self, module: nn.Module, batch: Tensor) -> tuple[Tensor, ...]:
        """The parts of a batch that are better run one after the other."""
        return (batch,)

    def output_layout(self, caller: FrameType | None) -> torch.memory_format | None:
        """None for the strides that eager gives."""
        return None
