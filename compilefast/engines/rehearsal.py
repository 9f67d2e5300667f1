"""Record a module around its layers with custom code, before that code has run.

The code may run only once, and at the first call on the same values as at any later one. So the module is
recorded warily, with zeros for those layers' results.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.engines.examiner import Examiner
from compilefast.engines.fallback import Original
from compilefast.engines.first_call import keep_arguments
from compilefast.engines.interception import intercepted, outermost_slot
from compilefast.engines.wary import record_warily
from compilefast.errors import Unsupported
from compilefast.graph.nodes import Spec
from compilefast.graph.pauses import Pause, hand_on_inputs
from compilefast.graph.record import Recording
from compilefast.graph.recorder import active_recorder
from compilefast.guard.arguments import describe_call
from compilefast.guard.saved import Change, Saved
from compilefast.guard.snapshot import Snapshot
from compilefast.guard.watched_call import unwatched
from compilefast.runtime.call import Call

StandIn = Callable[[int, Call], Tensor]  # is given a layer's number, and its call


def rehearse(module: nn.Module, snapshot: Snapshot, examiner: Examiner, call: Call) -> Recording:
    changes, kept = changes_from_now(module, snapshot), keep_arguments(call)

    def record() -> Recording:
        with _standing_in(snapshot, functools.partial(_record_pause, kept)):
            return examiner.record(module, snapshot, False, kept)

    recording = record_warily(module, snapshot, record)
    # It is now known to have no effects, so it can be watched like any other call.
    own, earlier = keep_arguments(call), len(changes())

    def unless_prepared(_: int, inner: Call) -> Tensor:
        if len(changes()) > earlier + len(snapshot.paused):  # each has a stand-in
            raise Unsupported("it changes itself for the length of its call")
        return _zeros_for(inner)

    def forward() -> Any:
        with _standing_in(snapshot, unless_prepared):
            return type(module).forward(module, *own.arguments[0], **own.arguments[1])

    examiner.watch(module, snapshot, own, Original(forward))
    if recording.written_inputs or recording.conditions or recording.edits_containers:
        raise Unsupported("it writes to its arguments, or reads them on the host")
    hand_on_inputs(recording.graph)
    return recording


def changes_from_now(module: nn.Module, snapshot: Snapshot) -> Callable[[], list[Change]]:
    """The snapshot holds now. Its copies lack the module's own attributes, and the adapters' scales."""
    tables = {id(place.table): place.table for place in snapshot.weights.scales.places}
    rest = Saved([vars(module), *tables.values()])
    return lambda: [*snapshot.saved.changes(), *rest.changes()]


@contextmanager
def _standing_in(snapshot: Snapshot, stand_in: StandIn) -> Iterator[None]:
    def as_layer(number: int, /, *args: Any, **kwargs: Any) -> Tensor:
        return stand_in(number, describe_call(args, kwargs))

    def handler(number: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return unwatched(as_layer, (number, *args), kwargs)

    layers = enumerate(snapshot.paused)
    with intercepted([(outermost_slot(layer), functools.partial(handler, n)) for n, layer in layers]):
        yield


def _record_pause(outer: Call, number: int, call: Call) -> Tensor:
    is_plain = not call.containers() and len(set(map(id, call.tensors))) == len(call.tensors) > 0
    if not is_plain or call.signature.switches != outer.signature.switches:
        raise Unsupported("its layer is given more than some tensors and values")
    recorder = active_recorder.get()
    with recorder.paused():
        result = _zeros_for(call)
        forms = [torch.empty_like(tensor, device="meta") for tensor in call.tensors]
        arguments = call.on(forms).arguments_around
        pause = Pause(number, arguments, [form.stride() for form in forms], Spec.of(result))
    recorder.note_call(pause, call.tensors, [result], {}, [False])
    return result


def _zeros_for(call: Call) -> Tensor:
    return torch.zeros_like(call.tensors[0], memory_format=torch.contiguous_format)
