"""CUDA graph capture that leaves other threads, and the caller's random numbers, alone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from compilefast.runtime.collector import garbage_collection_paused

_one_at_a_time = threading.Lock()


def capture(
    function: Callable[[], list[Tensor]], stream: torch.cuda.Stream, sibling: torch.cuda.CUDAGraph | None
) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    """The graph shares its memory with `sibling`. `function` must have run on this thread before."""
    graph = torch.cuda.CUDAGraph()
    # A collection could destroy an old graph, which CUDA forbids during a capture.
    with _one_at_a_time, garbage_collection_paused(), torch.cuda.stream(stream):
        with _stand_in_generator(stream.device):
            graph.capture_begin(pool=sibling.pool() if sibling else None, capture_error_mode="thread_local")
        try:
            outputs = function()
        finally:
            graph.capture_end()
    return graph, outputs


@contextmanager
def _stand_in_generator(device: torch.device) -> Iterator[None]:
    """A capture locks the default generator against all threads, and for good if it fails.

    Ours draw no random numbers, so they get a copy to lock.
    """
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)
