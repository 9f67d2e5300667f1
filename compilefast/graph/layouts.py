"""Record the costly layers without running them, where an earlier recording has shown their results' layout.

cuDNN and cuBLAS make a plan for each new shape, which takes far longer than the op, and a program uses few
of the plans that eager needs.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from compilefast.graph.nodes import aten, named_arguments

Shape = tuple[int, ...]


class Layouts:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[torch.dtype, list[int]]] = {}

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], may_skip: bool) -> Any:
        """The op's result, or zeros in its form. Anything irregular runs, and so raises what it has to."""
        named = named_arguments(op, args, kwargs)
        if (shape := _SHAPES[op](named)) is None:
            return op(*args, **kwargs)
        kind = op, *map(_without_sizes, named.values()), tuple(size == 1 for size in shape)
        if may_skip and kind in self._known:
            dtype, order = self._known[kind]
            return torch.empty_permuted(shape, order, dtype=dtype, device=args[0].device).zero_()
        result = op(*args, **kwargs)
        order = _order(result)
        if result.shape == shape and result.permute(order).is_contiguous():
            self._known[kind] = result.dtype, order
        return result


_in_use: ContextVar[tuple[Layouts, bool] | None] = ContextVar("layouts", default=None)


@contextmanager
def recorded_with(layouts: Layouts, skips: bool) -> Iterator[None]:
    """Recordings made meanwhile add to `layouts`. If it `skips`, they run no op that it knows."""
    token = _in_use.set((layouts, skips))
    try:
        yield
    finally:
        _in_use.reset(token)


def run_for_recording(op: Any, args: Any, kwargs: dict[str, Any], is_unreadable: Callable[[], bool]) -> Any:
    """Only a result that `is_unreadable` to Python, within the recording and after it, can be made up."""
    if op not in _SHAPES or (in_use := _in_use.get()) is None:
        return op(*args, **kwargs)
    layouts, skips = in_use
    return layouts.run(op, args, kwargs, skips and is_unreadable())


def _without_sizes(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        ones = tuple(size == 1 for size in value.shape)  # such a dimension fits any layout
        return value.dtype, value.device, ones, *_order(value)
    return tuple(value) if isinstance(value, list) else value


def _order(tensor: Tensor) -> list[int]:
    """Its dimensions, from the outermost."""
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def _is_one_for_each(vector: Tensor | None, count: int) -> bool:
    return vector is None or vector.shape == (count,)


def _of_linear(named: dict[str, Any]) -> Shape | None:
    x, weight = named["input"], named["weight"]
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or not x.numel():
        return None
    return (*x.shape[:-1], len(weight)) if _is_one_for_each(named["bias"], len(weight)) else None


def _of_conv(named: dict[str, Any]) -> Shape | None:
    x, weight = named["input"], named["weight"]
    settings = [named[name] for name in ("stride", "padding", "dilation")]
    is_regular = x.ndim == weight.ndim == 4 and x.numel() and all(len(each) == 2 for each in settings)
    if not is_regular or named["groups"] != 1 or x.shape[1] != weight.shape[1] or min(settings[0]) < 1:
        return None
    axes = zip(x.shape[2:], weight.shape[2:], *settings, strict=True)
    sides = [(side + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for side, taps, stride, pad, gap in axes]
    is_valid = min(sides) > 0 and _is_one_for_each(named["bias"], len(weight))
    return (len(x), len(weight), *sides) if is_valid else None


def _of_attention(named: dict[str, Any]) -> Shape | None:
    q, k, v, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or not (q.numel() and k.numel()):
        return None
    scores = (*q.shape[:3], k.shape[2])
    mask_fits = mask is None or (
        mask.ndim == 4 and all(size in (1, full) for size, full in zip(mask.shape, scores, strict=True))
    )
    return tuple(q.shape) if mask_fits and (q.shape[:2], q.shape[3]) == (k.shape[:2], k.shape[3]) else None


def _of_group_norm(named: dict[str, Any]) -> Shape | None:
    """It has no plan, but is most of an eager decode."""
    x, groups = named["input"], named["num_groups"]
    if x.ndim < 3 or not x.numel() or groups < 1 or x.shape[1] % groups:
        return None
    is_valid = all(_is_one_for_each(named[name], x.shape[1]) for name in ("weight", "bias"))
    return tuple(x.shape) if is_valid else None


_SHAPES: dict[Any, Callable[[dict[str, Any]], Shape | None]] = {
    aten.linear.default: _of_linear,
    aten.conv2d.default: _of_conv,
    aten.scaled_dot_product_attention.default: _of_attention,
    aten.group_norm.default: _of_group_norm,
}
