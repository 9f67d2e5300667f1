"""One run of a program that stops for custom code, and its way back to Python if that code surprises it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compilefast.engines.fallback import Original, inner_modules_in_eager
from compilefast.engines.interception import intercepted, outermost_slot
from compilefast.engines.rehearsal import changes_from_now
from compilefast.errors import Unsupported
from compilefast.graph.nodes import Spec
from compilefast.graph.pauses import Pause
from compilefast.guard.arguments import describe_call
from compilefast.guard.modes import switches
from compilefast.guard.saved import Change, redo, undo
from compilefast.guard.snapshot import Snapshot
from compilefast.runtime.call import Call
from compilefast.torch_internals import version_of


class Surprise(Unsupported):
    """Custom code did more than compute a result of the form that was recorded."""


class _Answered(NamedTuple):
    layer: nn.Module
    result: Any
    written: dict[int, Tensor]  # the new values of those of its tensors that it wrote to


class Answers:
    """The custom code gets tensors of its own, which it may keep, and the program a copy of its result."""

    def __init__(
        self, module: nn.Module, snapshot: Snapshot, call: Call, original: Original, more: Callable[[], Any]
    ) -> None:
        """`more` gives whatever else the program depends on."""
        self.answered: list[_Answered] = []
        self._module, self._snapshot, self._call, self._original = module, snapshot, call, original
        self._more = more
        self._mode = torch.inference_mode if torch.is_inference_mode_enabled() else nullcontext
        self._changes = changes_from_now(module, snapshot)
        weights = snapshot.weights
        self._versions = weights.versions()
        self._state = (
            (weights.pointers, self._versions),
            weights.scales.read(),
            call.signature.switches,
            more(),
        )

    def answer(self, pause: Pause, tensors: Sequence[Tensor]) -> Tensor:
        layer, values = self._snapshot.paused[pause.number], iter(tensors)
        given = [
            _copy(next(values), strides) if place is None else self._call.tensors[place]
            for place, strides in zip(pause.inputs, pause.strides, strict=True)
        ]
        versions = {n: version_of(given[n]) for n, place in enumerate(pause.inputs) if place is None}
        args, kwargs = pause.arguments(given)
        self._original.has_failed = True  # whatever it raises is the caller's
        # Another replay, of this module or of one that shares its memory, would overwrite this one's.
        with self._mode(), inner_modules_in_eager():
            result = layer(*args, **kwargs)
        self._original.has_failed = False
        written = {n: given[n] for n, version in versions.items() if version_of(given[n]) != version}
        self.answered.append(_Answered(layer, result, written))
        is_as_recorded = (
            type(result) is Tensor and not result.requires_grad and Spec.of(result) == pause.result
        )
        if written or not is_as_recorded or not self._is_unchanged():
            raise Surprise
        self.answered[-1] = _Answered(layer, result.clone(), {})  # it may write to its result later
        return result

    def leave_the_rest_to_python(self) -> None:
        """The original call starts over, on the module as it was, and is given the answers so far."""
        self._original.put_within(functools.partial(_answered_again, self.answered, self._changes()))

    def wrote_to_other_layers(self) -> bool:
        """Such a write cannot be taken back, so the layers before it may read the new values too."""
        weights, own = self._snapshot.weights, set(map(id, self.answered[-1].layer.parameters()))
        unknown = [None] * len(weights.tensors)
        then = zip(weights.pointers, self._versions or unknown, strict=True)
        now = zip(map(Tensor.data_ptr, weights.tensors), weights.versions() or unknown, strict=True)
        states = zip(weights.tensors, then, now, strict=True)
        return any(old != new and id(weight) not in own for weight, old, new in states)

    def _is_unchanged(self) -> bool:
        weights = self._snapshot.weights
        state = weights.state(), weights.scales.read(), switches(), self._more()
        return state == self._state and self._snapshot.has_same_objects(self._module)


def _copy(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return (
        tensor.clone()
        if tensor.stride() == strides
        else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    )


@contextmanager
def _answered_again(answered: list[_Answered], changes: list[Change]) -> Iterator[None]:
    pending = answered[::-1]

    def handler(layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not pending or pending[-1].layer is not layer:
            return forward(*args, **kwargs)
        _, result, written = pending.pop()
        for number, value in written.items():
            tensor = describe_call(args, kwargs).tensors[number].copy_(value)
            result = tensor if result is value else result
        if not pending:
            redo(changes)
        return result

    undo(changes)
    try:
        layers = dict.fromkeys(each.layer for each in answered)
        with intercepted([(outermost_slot(layer), functools.partial(handler, layer)) for layer in layers]):
            yield
    finally:
        if pending:
            redo(changes)
