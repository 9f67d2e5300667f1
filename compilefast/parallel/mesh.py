"""The ranks, and torch.distributed's connections between them: NCCL for tensors on GPUs, gloo for the rest.

The connections are our own, made through the process group's store and unknown to its registry. NCCL waits
for ever if one is destroyed before the CUDA graphs that use it, and `destroy_process_group` would do that.
"""

import atexit
import gc
import itertools
import json
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from compilefast.errors import ParallelError
from compilefast.locks import ProcessLock
from compilefast.torch_internals import default_store_and_timeout, new_connection

_SHORT_MESSAGE = 256  # bytes; a longer one takes a second round
_HEADER = 4

Sizes = tuple[list[int], list[int]]  # bytes from each rank, and to each


class Mesh:
    """One rank by itself, which takes the others to agree and to send zeros: see `rehearsal`."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.has_the_inputs = True  # those that all compute on
        self.lock = ProcessLock()  # held for a whole call
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # each can `release` its CUDA graphs
        self.traffic: dict[str, Any] = {}  # each component's latest `Traffic`

    def tell(self, message: Any) -> list[Any]:
        """Every rank's message, as JSON carries it. It is the hosts that meet, so no GPU is waited for."""
        return [message] * self.ranks

    def broadcast(self, data: Tensor) -> None:
        """From rank 0."""

    def all_to_all(
        self, members: tuple[int, ...], received: Tensor, sent: Tensor, sizes: Sizes, runs_aside: bool
    ) -> Any:
        """Returns what to `wait` for."""
        received.zero_()

    def wait(self, work: Any) -> None:
        """On a GPU, it is the current stream that waits."""

    def break_off(self, reason: str) -> ParallelError:
        return ParallelError(f"rank {self.rank} has lost touch with the others: {reason}")


class ConnectedMesh(Mesh):
    _numbers = itertools.count()

    def __init__(self, owns_group: bool) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size())
        self.has_the_inputs = self.rank == 0
        self.group = weakref.ref(dist.group.WORLD)
        self._owns_group, self._process = owns_group, os.getpid()
        store, self._timeout = default_store_and_timeout()
        self._store = dist.PrefixStore(f"compilefast/{next(self._numbers)}", store)
        self._everyone = tuple(range(self.ranks))
        self._connections: dict[tuple[str, tuple[int, ...]], Any] = {}
        self._failure: str | None = None
        # Finalizers, which destroy CUDA graphs, stop at an exit handler that the first of them registers.
        weakref.finalize(self, lambda: None)
        atexit.register(self.close)

    def tell(self, message: Any) -> list[Any]:
        text = json.dumps(message).encode()
        data = len(text).to_bytes(_HEADER, "little") + text
        answers = self._gather(data, _SHORT_MESSAGE)
        ends = [_HEADER + int.from_bytes(answer[:_HEADER], "little") for answer in answers]
        if max(ends) > _SHORT_MESSAGE:
            answers = self._gather(data, max(ends))
        return [json.loads(answer[_HEADER:end]) for answer, end in zip(answers, ends, strict=True)]

    def broadcast(self, data: Tensor) -> None:
        with self._watched():
            self._connection(data.device.type, self._everyone).broadcast([data]).wait()

    def all_to_all(
        self, members: tuple[int, ...], received: Tensor, sent: Tensor, sizes: Sizes, runs_aside: bool
    ) -> Any:
        options: Any = dist.AllToAllOptions()
        options.asyncOp = runs_aside  # on a stream of NCCL's own
        with self._watched():
            return self._connection(sent.device.type, members).alltoall_base(received, sent, *sizes, options)

    def wait(self, work: Any) -> None:
        if work is not None:
            with self._watched():
                work.wait()

    def break_off(self, reason: str) -> ParallelError:
        for connection in self._disconnect(reason):
            connection.abort()
        return super().break_off(self._failure or reason)

    def close(self) -> None:
        if os.getpid() != self._process:  # a fork has none of the connections' threads
            return
        for connection in self._disconnect("the process is ending"):
            torch.cuda.synchronize()
            connection.shutdown()
        if self._owns_group and dist.is_initialized() and dist.group.WORLD is self.group():
            dist.destroy_process_group()

    def _disconnect(self, reason: str) -> list[Any]:
        """Close gloo's sockets, which tells any rank that waits. Returns NCCL's, free of CUDA graphs."""
        self._failure = self._failure or reason
        on_gpus = [connection for (kind, _), connection in self._connections.items() if kind == "cuda"]
        self._connections.clear()
        if on_gpus:
            for user in list(self.users):
                user.release()
            gc.collect()
        return on_gpus

    def _gather(self, data: bytes, size: int) -> list[bytearray]:
        answers = [bytearray(size) for _ in range(self.ranks)]
        own, *tensors = (
            torch.frombuffer(each, dtype=torch.uint8)
            for each in (bytearray(data[:size].ljust(size)), *answers)
        )
        with self._watched():
            self._connection("votes", self._everyone).allgather([tensors], [own]).wait()
        return answers

    def _connection(self, kind: str, members: tuple[int, ...]) -> Any:
        """Made at its first use, which all its members come to together, and never within a capture."""
        if (kind, members) not in self._connections:
            store = dist.PrefixStore(f"{kind}/{members}", self._store)
            place = members.index(self.rank), len(members)
            self._connections[kind, members] = new_connection(kind == "cuda", store, *place, self._timeout)
        return self._connections[kind, members]

    @contextmanager
    def _watched(self) -> Iterator[None]:
        if self._failure:
            raise super().break_off(self._failure)
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        try:
            yield
        except RuntimeError as error:
            if is_capturing:  # nothing was sent, so it is only the capture that has failed
                raise
            raise self.break_off(
                f"a rank has died, or did not make the same call in time ({error})"
            ) from None


_meshes: list[Mesh] = []  # the last is the current one


def current_mesh() -> Mesh | None:
    """It joins the user's process group, or starts one from torchrun's environment. One process has none."""
    if _meshes and not isinstance(_meshes[-1], ConnectedMesh):
        return _meshes[-1]
    starts_group = will_start_group()
    if starts_group:
        has_gpus = torch.cuda.is_available() and dist.is_nccl_available()
        if has_gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    latest = _meshes[-1] if _meshes else None
    if not isinstance(latest, ConnectedMesh) or latest.group() is not dist.group.WORLD:
        _meshes[:] = [ConnectedMesh(starts_group)]
    return _meshes[-1]


def will_start_group() -> bool:
    return dist.is_available() and not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def rehearsal(rank: int, ranks: int) -> Iterator[Mesh]:
    """Compile and call within it, to run one rank's share alone. Its time is real, and its image is not."""
    if not 0 <= rank < ranks or ranks < 2:
        raise ValueError(f"a rehearsal needs two ranks or more, and one of them; not rank {rank} of {ranks}")
    _meshes.append(mesh := Mesh(rank, ranks))
    try:
        yield mesh
    finally:
        _meshes.remove(mesh)
