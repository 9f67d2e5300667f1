"""What an engine has to be told about a module. The defaults suit one of which nothing is known."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from compilefast.guard.rules import Library
from compilefast.runtime.call import Call


class Moves(Enum):
    """How often a module's weights leave the card."""

    NEVER = auto()
    EACH_IMAGE = auto()
    EACH_CALL = auto()
    REPLACED_EACH_CALL = auto()  # by new tensors, so whoever holds the old ones keeps them on the card

    @property
    def is_at_each_call(self) -> bool:
        return self in (Moves.EACH_CALL, Moves.REPLACED_EACH_CALL)


class Number(NamedTuple):
    """An argument that changes from call to call, and that `forward` takes as a tensor just as well."""

    name: str
    kinds: tuple[type, ...] = (int, float)
    one_for_each: str | None = None  # If it has to be a list then, the argument that is as long.


@dataclass(frozen=True)
class Role(Library):
    timestep: str | None = None  # the argument that a denoising loop walks along
    conditioning: frozenset[str] = frozenset()  # those that may well stay the same over one
    numbers: tuple[Number, ...] = ()
    late: frozenset[str] = frozenset()  # what a ControlNet delivers
    feeds_unet: bool = False
    is_unet: bool = False
    is_vae_half: bool = False

    def for_regions(self) -> Self:
        return type(self)(is_vae_half=self.is_vae_half)

    def is_pipeline(self, target: Any) -> bool:
        """Whether a call of this object is one denoising loop."""
        return False

    def timesteps_of(self, pipeline: Any) -> Any:
        """Those of its running loop, if it tells."""
        return None

    def moves_weights(self, layer: nn.Module) -> Moves:
        return Moves.NEVER

    def places_of_forward(self, layer: nn.Module) -> Iterable[tuple[dict[str, Any], str]]:
        """The tables and names under which a library's wrappers keep the `forward` that they wrap."""
        return ()

    def keyword_with_scale(self, module: nn.Module) -> str | None:
        """That of a dict whose entry "scale" multiplies the adapters' scales for the length of a call."""
        return None

    def prepare(self, module: nn.Module, call: Call) -> None:
        """Do the one-off work on `module` that this call would begin with."""

    def while_recorded(self, module: nn.Module, classes: Collection[type]) -> AbstractContextManager[Any]:
        return nullcontext()

    def passes(self, module: nn.Module, batch: Tensor) -> tuple[Tensor, ...]:
        """The parts of a batch that are better run one after the other."""
        return (batch,)

    def output_layout(self, caller: FrameType | None) -> torch.memory_format | None:
        """None for the strides that eager gives."""
        return None
