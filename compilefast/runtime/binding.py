"""How far a program is tied to the adapters that it was recorded with: to their scales, and their ranks."""

import array
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compilefast.graph.record import Recording
from compilefast.ops.library import merged_weight, scaled_weight
from compilefast.runtime.call import Call
from compilefast.runtime.scales import filled_with, rounded
from compilefast.runtime.weights import Weights


@dataclass(eq=False)
class Binding:
    scales: Tensor | None = None  # the program's last weight, and its own
    pinned: list[str] | None = None  # their values, if the module has done more than multiply by them
    ranks: bytes | None = None  # None if any will do
    _loaded: bytes = b""

    def fits(self, weights: Weights, call: Call) -> bool:
        return self.ranks in (None, weights.ranks) and (
            self.pinned is None or self.pinned == _printed(weights, call)
        )

    def after(self, weights: Weights) -> list[Tensor]:
        """All that the program takes for its weights."""
        return weights.tensors if self.scales is None else [*weights.tensors, self.scales]

    def load(self, weights: Weights, call: Call) -> tuple[bytes, bool]:
        """Bring `scales` up to date. Returns their values, and whether that took a write."""
        if self.scales is None:
            return b"", False
        values = array.array("f", _values(weights, call))
        if is_new := values.tobytes() != self._loaded:
            self.scales.copy_(torch.frombuffer(values, dtype=torch.float32), non_blocking=True)
            self._loaded = values.tobytes()
        return self._loaded, is_new

    def for_callers_graph(self, weights: Weights, call: Call) -> list[Tensor]:
        """As `after`, with scales that no later call writes to."""
        own = [] if self.scales is None else [filled_with(_values(weights, call), self.scales.device)]
        return [*weights.tensors, *own]


def binding_of(recording: Recording, weights: Weights, call: Call) -> Binding:
    """After the passes have rewritten the recording's graph."""
    placeholders = list(recording.graph.find_nodes(op="placeholder", sort=True))
    takes_any_rank = all(_is_only_merged(placeholders[index]) for index in weights.low_rank)
    return Binding(
        recording.scales,
        _printed(weights, call) if recording.is_pinned else None,
        None if takes_any_rank else weights.ranks,
    )


def _is_only_merged(factor: Node) -> bool:
    """Then no shape in the program depends on its rank."""
    return all(
        user.target is merged_weight or (user.target is scaled_weight and _is_only_merged(user))
        for user in factor.users
    )


def _values(weights: Weights, call: Call) -> list[Any]:
    """Zeros if the module has changed under a run on trust, whose result the guard is about to reject."""
    return weights.scales.read(call.scale) or [0.0] * len(weights.scales.places)


def _printed(weights: Weights, call: Call) -> list[str]:
    return list(map(rounded, _values(weights, call)))
