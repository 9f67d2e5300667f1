"""Gluon for Triton's interpreter, which has none: a thread for each partition, and layouts ignored.

Copies and products happen at once, so this checks indices, barrier phases and arithmetic, but not fences.
"""

import dataclasses
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import triton.language as tl

from compilefast.ops import toolchain

_turn = threading.Condition()  # Partitions run one at a time, and yield only where they wait.
DEADLOCK_SECONDS = 20


def _number(value):
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else getattr(value, "value", value))


class Shared:
    """A buffer or a barrier in shared memory, or an array of them."""

    def __init__(self, dtype, shape, value=None, whole=None):
        self.dtype, self.shape, self.value, self.whole, self.items = dtype, shape, value, whole, {}

    def index(self, index):
        assert 0 <= _number(index) < _number(self.shape[0])
        return self.items.setdefault(_number(index), Shared(self.dtype, self.shape[1:]))

    def load(self, layout):
        return math.nan if self.value is None else self.value

    def store(self, value):
        self.value = value
        if self.whole is not None:
            self.whole.store(value.reshape(list(self.whole.shape)))

    def reshape(self, shape):
        return Shared(self.dtype, shape, None if self.value is None else self.value.reshape(shape), self)

    def permute(self, order):
        return self._holding(self.value.permute(order))

    def slice(self, start, length, dim):
        """A store to it leaves NaN in the rest of the buffer."""

        def store(value):
            index = tl.expand_dims(tl.arange(0, self.shape[dim]) - start, 1 - dim)
            inside = (index >= 0) & (index < length)
            spread = tl.gather(value, tl.broadcast_to(tl.where(inside, index, 0), self.shape), dim)
            self.store(tl.where(inside, spread, math.nan).to(value.dtype))

        index = tl.expand_dims(start + tl.arange(0, length), 1 - dim)
        shape = [length if axis == dim else size for axis, size in enumerate(self.shape)]
        part = Shared(self.dtype, shape)
        if self.value is not None:
            part.value = tl.gather(self.value, tl.broadcast_to(index, shape), dim)
        part.store = store
        return part

    def _holding(self, value):
        return Shared(self.dtype, [_number(size) for size in value.shape], value)


def _init(barrier, count):
    barrier.count = barrier.arrivals = _number(count)
    barrier.bytes = barrier.phase = 0


def _update(barrier, arrivals, pending_bytes):
    barrier.arrivals -= arrivals
    barrier.bytes += pending_bytes
    assert barrier.arrivals >= 0 and barrier.bytes >= 0
    if barrier.arrivals == barrier.bytes == 0:
        barrier.arrivals, barrier.phase = barrier.count, barrier.phase ^ 1
        _turn.notify_all()


def _wait(barrier, phase, pred=True):
    if _number(pred):
        assert _turn.wait_for(lambda: barrier.phase != _number(phase), DEADLOCK_SECONDS), "deadlock"


def _fetch(descriptor, position, barrier, destination):
    destination.value = descriptor.load(position)
    _update(barrier, 0, -destination.value.handle.data.nbytes)


def _multiply(x, weight, total, use_acc, is_async):
    return tl.dot(x.value if isinstance(x, Shared) else x, weight.value, total if use_acc else None)


def _plain(argument):
    """The interpreter takes compile-time constants as Python's own numbers."""
    if dataclasses.is_dataclass(argument):
        return type(argument)(*map(_number, vars(argument).values()))
    return argument


def _run_partitions(partitions, warps, registers):
    def run(function, arguments):
        with _turn:
            function.rewrite()(*map(_plain, arguments))

    with ThreadPoolExecutor(len(partitions)) as pool:
        for job in [pool.submit(run, *partition) for partition in partitions]:
            job.result()


def _nothing(*args):
    return None


class _Language:
    warp_specialize = staticmethod(_run_partitions)
    allocate_shared_memory = staticmethod(lambda dtype, shape, layout: Shared(dtype, shape))
    arange = staticmethod(lambda start, end, layout: tl.arange(start, end))
    zeros = staticmethod(lambda shape, dtype, layout: tl.full(shape, 0, dtype))
    full = staticmethod(lambda shape, value, dtype, layout: tl.full(shape, value, dtype))
    convert_layout = staticmethod(lambda value, layout: value)

    def __getattr__(self, name):
        return _nothing if name.endswith("Layout") else getattr(tl, name)


_HOPPER = SimpleNamespace(
    mbarrier=SimpleNamespace(
        MBarrierLayout=_nothing,
        init=_init,
        wait=_wait,
        arrive=lambda barrier, pred=True: _update(barrier, _number(pred), 0),
        expect=lambda barrier, size: _update(barrier, 1, _number(size)),
    ),
    tma=SimpleNamespace(store_wait=_nothing),
    fence_async_shared=_nothing,
    warpgroup_mma=_multiply,
    warpgroup_mma_wait=lambda pending, deps: deps if len(deps) > 1 else deps[0],
)


def install():
    """Call after the ops are imported, and before a kernel has run."""
    stand_ins = {
        "gl": _Language(),
        "hopper": _HOPPER,
        "sync_warps": _nothing,
        "tma_load": _fetch,
        "tma_store": lambda descriptor, position, source: descriptor.store(position, source.value),
        "GluonDescriptor": lambda *args: toolchain.TensorDescriptor(*args[:4]),
    }
    tl.core.tensor_descriptor_base.layout = tl.block_type.layout = None
    for name, module in sys.modules.items():
        if name.startswith("compilefast.ops."):
            vars(module).update({key: value for key, value in stand_ins.items() if key in vars(module)})
