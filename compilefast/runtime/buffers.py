"""Static memory that all of a module's executions share, since only one is current at a time."""

import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compilefast.graph.nodes import Spec
from compilefast.torch_internals import copy_many


@dataclass(eq=False)
class Buffer:
    """It knows what it holds: a value made by `recipe`, from what `mark` stands for."""

    tensor: Tensor
    mark: object = None
    recipe: bytes | None = None


class Buffers:
    """A buffer lives as long as some execution uses it. All sizes thus share the derived weights."""

    def __init__(self) -> None:
        self.fills = 0  # how often a segment has written to any
        self._alive: weakref.WeakValueDictionary[Any, Buffer] = weakref.WeakValueDictionary()

    def take(self, wanted: Sequence[tuple[Hashable, Spec, torch.memory_format]]) -> list[Buffer]:
        """Each is named with the group that shares it."""
        taken: Counter[Any] = Counter()
        buffers = []
        for kind in wanted:
            taken[kind] += 1
            buffer = self._alive.get((kind, taken[kind]))
            if buffer is None:
                buffer = self._alive[kind, taken[kind]] = Buffer(allocate(*kind[1:]))
            buffers.append(buffer)
        return buffers


def allocate(spec: Spec, layout: torch.memory_format) -> Tensor:
    layout = layout if len(spec.shape) == 4 else torch.contiguous_format
    return torch.empty(spec.shape, dtype=spec.dtype, device=spec.device, memory_format=layout)


def layout_of(tensor: Tensor) -> torch.memory_format:
    is_nhwc = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if is_nhwc else torch.contiguous_format


def copy_all(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """ControlNet hands over 13 tensors at each step, so those alike go in one launch."""
    if len(destinations) == len(sources) == 1:
        destinations[0].copy_(sources[0])
        return
    batches: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
    for destination, source in zip(destinations, sources, strict=True):
        batch = batches.setdefault((source.dtype, source.stride() == destination.stride()), ([], []))
        batch[0].append(destination)
        batch[1].append(source)
    for batch in batches.values():
        if len(batch[0]) == 1:
            batch[0][0].copy_(batch[1][0])
        else:
            copy_many(*batch)
