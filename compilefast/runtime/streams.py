"""Streams of our own to capture on, each with cuBLAS workspaces that nobody can free.

PyTorch keeps a workspace for each stream, and a graph points to that of the stream that captured it. Any
library may clear them all. So ours come from a pool that is never released, and that nothing else draws on.
A stream is lent to one module at a time, and used again after it, so deleted pipelines leave nothing behind.
"""

import weakref
from collections import defaultdict

import torch

from compilefast.runtime import driver
from compilefast.torch_internals import route_stream_to_pool, stop_routing_to_pool

_idle: dict[tuple[torch.device, int], list[tuple[torch.cuda.Stream, object]]] = defaultdict(list)


class OwnStream:
    def __init__(self, device: torch.device, priority: int) -> None:
        idle = _idle[device, priority]
        lent = idle.pop() if idle else (driver.new_stream(device, priority), torch.cuda.graph_pool_handle())
        self.stream, self._workspaces = lent
        weakref.finalize(self, idle.append, lent)

    def claim_workspaces(self) -> None:
        """Have cuBLAS and cuBLASLt take theirs now, for this thread, and not in the middle of a capture."""
        device = self.stream.device
        with torch.cuda.stream(self.stream):
            left, product = torch.empty(2, 16, 16, dtype=torch.float16, device=device)
            route_stream_to_pool(device, self._workspaces)
            try:
                torch.mm(left, left, out=product)
                torch.addmm(left[0], left, left, out=product)
            finally:
                stop_routing_to_pool(device, self._workspaces)
