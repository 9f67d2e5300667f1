"""Take a call's arguments apart: its tensors, and a key for everything else that a recording bakes in."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from compilefast.errors import Unsupported
from compilefast.graph.nodes import Spec
from compilefast.guard.modes import switches
from compilefast.guard.values import key_of
from compilefast.runtime.call import DICTS, Call, Signature, is_sequence
from compilefast.runtime.scales import is_number
from compilefast.runtime.weights import is_plain_tensor
from compilefast.torch_internals import settle_attention_order


def describe_call(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    names: Sequence[str] = (),
    conditioning: Collection[str] = (),
    late: Collection[str] = (),
    timestep: str | None = None,
) -> Call:
    """`names` are those of the positional arguments, as far as known."""
    tensors: list[Tensor] = []
    held: list[int] = []
    awaited: list[int] = []
    described, position = [], None
    labels = [*names[: len(args)], *(f"argument {i}" for i in range(len(names), len(args))), *kwargs]
    for label, value in zip(labels, (*args, *kwargs.values()), strict=True):
        first = len(tensors)
        described.append((label, _describe(value, tensors, label)))
        if label in conditioning:
            held.extend(range(first, len(tensors)))
        elif label in late:
            awaited.extend(range(first, len(tensors)))
        elif label == timestep and isinstance(value, Tensor):
            position = first
    if tensors and tensors[0].is_cuda:
        settle_attention_order(tensors[0].device)  # or the first call would seem to change a switch
    return Call(
        (args, kwargs), tensors, held, awaited, Signature(len(args), tuple(described), switches()), position
    )


def without_scale(call: Call, keyword: str | None) -> Call:
    """The same call, with the entry "scale" of that argument as its own `scale`."""
    args, kwargs = call.arguments
    if keyword is None or type(kwargs.get(keyword)) is not dict:
        return call
    rest = dict(kwargs[keyword])
    scale = rest.pop("scale", 1.0)
    if not is_number(scale) or scale == 0:  # Zero cannot be undone, and so resets the adapters.
        return call
    described = dict(call.signature.arguments) | {keyword: _describe(rest or None, [], keyword)}
    return replace(
        call,
        arguments=(args, kwargs | {keyword: rest or None}),
        signature=call.signature._replace(arguments=tuple(described.items())),
        scale=scale,
        as_given=call.signature,
    )


def _describe(value: Any, tensors: list[Tensor], label: str) -> Hashable:
    if isinstance(value, Tensor) and is_plain_tensor(value):
        tensors.append(value)
        # Strides decide whether `contiguous` and `reshape` copy, and how the results are laid out.
        return Spec.of(value), tuple(
            step * (n > 1) for n, step in zip(value.shape, value.stride(), strict=True)
        )
    if (key := key_of(value)) is not None:
        return key
    if is_sequence(value):
        return type(value), *(_describe(item, tensors, label) for item in value)
    if type(value) in DICTS and all(map(key_of, value)):
        return type(value), *((key_of(name), _describe(item, tensors, label)) for name, item in value.items())
    if type(value) is slice and all(ends := tuple(map(key_of, (value.start, value.stop, value.step)))):
        return slice, *ends
    raise Unsupported(f"an argument is a {type(value).__name__} ({label})")
