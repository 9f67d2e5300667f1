"""One call's arguments: its tensors, and a signature of everything else that a recording bakes in."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compilefast.errors import Unsupported
from compilefast.graph.nodes import Spec
from compilefast.graph.record import PLAIN_VALUES
from compilefast.runtime.weights import is_plain_tensor
from compilefast.torch_internals import has_global_hooks, is_being_traced

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Call:
    arguments: Arguments
    tensors: list[Tensor]
    conditioning: list[int]  # which of `tensors` usually stay the same over a denoising loop
    late: list[int]  # and which come from a model that may still be running
    signature: Hashable

    def with_tensors(self, tensors: Sequence[Tensor]) -> Arguments:
        return _substitute(self.arguments, iter(tensors))


def describe_call(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    names: Sequence[str] = (),
    conditioning: Collection[str] = (),
    late: Collection[str] = (),
) -> Call:
    """`names` are those of the positional arguments, as far as known."""
    tensors: list[Tensor] = []
    held: list[int] = []
    awaited: list[int] = []
    described = []
    labels = [*names[: len(args)], *[""] * (len(args) - len(names)), *kwargs]
    for label, value in zip(labels, (*args, *kwargs.values()), strict=True):
        first = len(tensors)
        described.append((label, _describe(value, tensors)))
        if label in conditioning:
            held.extend(range(first, len(tensors)))
        elif label in late:
            awaited.extend(range(first, len(tensors)))
    return Call((args, kwargs), tensors, held, awaited, (len(args), *described, _ambient_settings()))


def require_plain_inference(tensors: Iterable[Tensor]) -> None:
    """Refuse a call from which more is expected than its result."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise Unsupported("gradients are needed (call it under torch.no_grad())")
    if has_global_hooks():
        raise Unsupported("a global forward hook is registered")
    if is_being_traced():
        raise Unsupported("the call is being traced or transformed")


def _describe(value: Any, tensors: list[Tensor]) -> Hashable:
    if isinstance(value, Tensor) and is_plain_tensor(value):
        tensors.append(value)
        return Spec.of(value)
    if isinstance(value, PLAIN_VALUES):
        return repr(value)  # tells 1 from 1.0 and True, and makes NaN equal to itself
    if type(value) in (list, tuple):
        return type(value), *(_describe(item, tensors) for item in value)
    if type(value) is dict:
        return dict, *((key, _describe(item, tensors)) for key, item in value.items())
    raise Unsupported(f"an argument is a {type(value).__name__}")


def _substitute(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, Tensor):
        return next(tensors)
    if type(value) in (list, tuple):
        return type(value)([_substitute(item, tensors) for item in value])
    if type(value) is dict:
        return {key: _substitute(item, tensors) for key, item in value.items()}
    return value


def _ambient_settings() -> Hashable:
    """Global switches that change which ops are recorded, or which kernels a CUDA graph holds."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        *(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.nn.functional.scaled_dot_product_attention,  # other attention libraries patch it
        cuda.matmul.fp32_precision,
        cuda.cudnn_sdp_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cudnn.enabled,
    )
