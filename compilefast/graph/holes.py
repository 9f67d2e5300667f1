"""A layer that a recording cannot see into, as one node: it is called at each replay, as it was then.

That suits a library's layer that fetches, casts or unpacks its own weights and does nothing else.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compilefast.errors import Unsupported
from compilefast.graph.nodes import Spec
from compilefast.graph.recorder import active_recorder
from compilefast.torch_internals import shares_storage

_LAYER = "a layer that holds its own weights"
_layers: ContextVar[Sequence[nn.Module]] = ContextVar("layers", default=())


class Window(NamedTuple):
    """The rows that one row of a convolution's result reads."""

    reach: int
    stride: int
    padding: int

    @classmethod
    def of(cls, taps: int, stride: int, padding: int, dilation: int) -> "Window":
        return cls(dilation * (taps - 1) + 1, stride, padding)


class Mixing(NamedTuple):
    first_dim: int  # The dimensions before it are kept apart. It may count from the end.
    window: Window | None = None


@dataclass(frozen=True, eq=False)
class Hole:
    """It names its layer by number, since modules that are alike share a program."""

    number: int
    result: Spec
    takes_contiguous: bool
    mixing: Mixing
    has_effects = True  # it may fetch the next layer's weights, so it is neither hoisted nor dropped
    __name__ = "layer"

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        output = _layers.get()[self.number](x.contiguous() if self.takes_contiguous else x, *args, **kwargs)
        if not isinstance(output, Tensor) or Spec.of(output) != self.result:
            raise Unsupported(f"{_LAYER} gave a result of another form than before")
        return [output]


def record_hole(
    number: int, mixing: Mixing, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    recorder = active_recorder.get()
    # Outside inference mode, since the layer may keep the weights that it makes.
    with recorder.paused(), torch.inference_mode(False), torch.no_grad():
        result = forward(*args, **kwargs)
    x = args[0] if args else None
    if not isinstance(x, Tensor) or type(result) is not Tensor or shares_storage(x, result):
        recorder.refusal = recorder.refusal or f"{_LAYER} does not make one tensor from another"
    elif any(map(torch.is_autocast_enabled, ("cuda", "cpu"))):
        recorder.refusal = recorder.refusal or f"{_LAYER} is called under autocast"
    else:
        hole = Hole(number, Spec.of(result), x.is_contiguous(), mixing)
        recorder.note_call(hole, args, [result], kwargs, [True])
    return result


@contextmanager
def layers_in_holes(layers: Sequence[nn.Module]) -> Iterator[None]:
    token = _layers.set(layers)
    try:
        yield
    finally:
        _layers.reset(token)
