"""Let the UNet's encoder run beside the ControlNet that was called just before it.

The ControlNet stays on the caller's stream, so its outputs are as safe to use as any. It leaves a mark
ahead of its work. A UNet that is given the very tensors that the ControlNet had, unwritten since, can
start from that mark on a second stream.
"""

import threading
import time
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from compilefast.torch_internals import version_of


class Moment(NamedTuple):
    thread: int
    stream: torch.cuda.Stream
    time: int


class _Mark(NamedTuple):
    moment: Moment
    event: torch.cuda.Event
    inputs: list[tuple[weakref.ref[Tensor], int, int]]  # each with its version and address


_this_thread = threading.local()


def now(device: torch.device) -> Moment:
    return Moment(threading.get_ident(), torch.cuda.current_stream(device), time.perf_counter_ns())


def leave_mark(inputs: Iterable[Tensor], device: torch.device) -> None:
    moment = now(device)
    counted = [(weakref.ref(t), version_of(t), t.data_ptr()) for t in inputs if not t.is_inference()]
    _this_thread.mark = _Mark(moment, moment.stream.record_event(), counted)


def find_mark(inputs: Iterable[Tensor], since: Moment) -> torch.cuda.Event | None:
    """An event by which `inputs` were complete, and so was the call that was running at `since`."""
    mark: _Mark | None = getattr(_this_thread, "mark", None)
    here = now(since.stream.device)
    if mark is None or not since[:2] == mark.moment[:2] == here[:2] or mark.moment.time <= since.time:
        return None
    return mark.event if all(_is_unwritten(tensor, mark) for tensor in inputs) else None


def _is_unwritten(tensor: Tensor, mark: _Mark) -> bool:
    return any(
        reference() is tensor and state == [version_of(tensor), tensor.data_ptr()]
        for reference, *state in mark.inputs
    )
