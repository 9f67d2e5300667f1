"""CUDA graph capture that leaves other threads, the default generator and the allocator as they were."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compilefast.locks import ProcessLock
from compilefast.runtime import driver
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.runtime.streams import OwnStream
from compilefast.torch_internals import (
    current_stream_handle,
    release_pool,
    route_stream_to_pool,
    stop_routing_to_pool,
)

_one_at_a_time = ProcessLock()


def caller_is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def why_no_graphs() -> str | None:
    allocator = torch.cuda.get_allocator_backend()
    return None if allocator == "native" else f"the {allocator} allocator has no private pools"


class CudaGraph:
    def __init__(self, site: OwnStream, pool: Any) -> None:
        self.site, self.pool = site, pool
        self._device = site.stream.device
        self._graph = torch.cuda.CUDAGraph()

    def begin(self) -> None:
        self._graph.capture_begin(pool=self.pool, capture_error_mode="thread_local")

    def end(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # PyTorch may have left the allocator in its capturing state, in which it frees nothing.
            with contextlib.suppress(RuntimeError):
                stop_routing_to_pool(self._device, self.pool)
                release_pool(self._device, self.pool)
            raise

    def replay(self) -> None:
        self._graph.replay()


class DriverGraph(CudaGraph):
    """For torch 2.11, whose own captures make every thread's use of the default generator raise."""

    def __init__(self, site: OwnStream, pool: Any) -> None:
        self.site, self.pool = site, pool
        self._device = site.stream.device

    def begin(self) -> None:
        route_stream_to_pool(self._device, self.pool)
        weakref.finalize(self, release_pool, self._device, self.pool).atexit = False
        try:
            driver.begin_capture(self.site.stream)
        except RuntimeError:
            stop_routing_to_pool(self._device, self.pool)
            raise

    def end(self) -> None:
        try:
            self._executable = driver.end_capture(self.site.stream)
        finally:
            stop_routing_to_pool(self._device, self.pool)
        weakref.finalize(self, driver.destroy, self._executable).atexit = False

    def replay(self) -> None:
        driver.launch(self._executable, current_stream_handle(self._device))


def graph_class() -> type[CudaGraph]:
    return DriverGraph if torch.__version__.startswith("2.11.") and not torch.version.hip else CudaGraph


def capture(
    function: Callable[[], list[Tensor]], site: OwnStream, sibling: CudaGraph | None
) -> tuple[CudaGraph, list[Tensor]]:
    """The graph shares its memory with `sibling`. `function` must have run on this thread before."""
    graph = graph_class()(site, sibling.pool if sibling else torch.cuda.graph_pool_handle())
    # A collection could destroy an old graph, which CUDA forbids during a capture.
    with _one_at_a_time(), garbage_collection_paused(), torch.cuda.stream(site.stream):
        site.claim_workspaces()
        graph.begin()
        try:
            outputs = function()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it would hide the cause
                graph.end()
            raise
        graph.end()
    return graph, outputs
