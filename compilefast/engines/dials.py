"""While a module is recorded, each of its scales gives way to a dial, which multiplies as a tensor does.

Asked for anything else, a dial answers as its number would. The recording is then pinned to those numbers.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from compilefast.runtime.scales import Scale, Scales
from compilefast.torch_internals import tree_map_only

_PRODUCTS = frozenset((torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__))


def _as_number(operation: Any, is_reflected: bool = False) -> Callable[..., Any]:
    def method(dial: "Dial", *others: Any) -> Any:
        operands = [_number_of(each) for each in (dial, *others)]
        return operation(*(operands[::-1] if is_reflected else operands))

    return method


class Dial:
    """No subclass of float, since PyTorch would read one without a word."""

    def __init__(self, place: Scale, value: Any, tensor: Tensor) -> None:
        self.place, self.value, self.tensor = place, value, tensor
        self.was_read = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS and len(args) == 2 and not kwargs and type(args[1]) is cls:
            return args[1] * args[0]
        args, kwargs = tree_map_only(Dial, _number_of, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __mul__(self, other: Any) -> Any:
        # Only then does the product have the dtype, and the digits, that it has with a number.
        is_alike = (
            isinstance(other, Tensor)
            and other.dtype in (torch.float32, torch.float16, torch.bfloat16)
            and other.ndim > 0
            and other.device == self.tensor.device
        )
        return other * self.tensor if is_alike else _number_of(self) * _number_of(other)

    def __eq__(self, other: object) -> Any:
        is_guarded = self.place.is_switch and type(other) in (int, float) and other == 0
        return self.value == 0 if is_guarded else _number_of(self) == _number_of(other)

    def __getattr__(self, name: str) -> Any:
        return getattr(_number_of(self), name)

    __rmul__ = __mul__
    __add__, __radd__ = _as_number(operator.add), _as_number(operator.add, True)
    __sub__, __rsub__ = _as_number(operator.sub), _as_number(operator.sub, True)
    __truediv__, __rtruediv__ = _as_number(operator.truediv), _as_number(operator.truediv, True)
    __pow__, __rpow__ = _as_number(operator.pow), _as_number(operator.pow, True)
    __lt__, __le__, __gt__, __ge__ = map(_as_number, (operator.lt, operator.le, operator.gt, operator.ge))
    __bool__, __float__, __int__, __neg__, __abs__ = map(_as_number, (bool, float, int, operator.neg, abs))
    __hash__, __repr__, __format__, __round__ = map(_as_number, (hash, repr, format, round))


def _number_of(value: Any) -> Any:
    if type(value) is not Dial:
        return value
    value.was_read = True
    return value.value


class Dials:
    """For one recording. `tensor` is the last of its weights."""

    def __init__(self, scales: Scales, call_scale: float, device: torch.device) -> None:
        self._places, self._values = scales.places, scales.read(call_scale) or []
        with torch.inference_mode(False):
            self.tensor = torch.tensor([float(v) for v in self._values], dtype=torch.float32, device=device)
        self.is_pinned = False

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the recording, which has to see each dial's tensor being taken."""
        numbers = [place.table[place.key] for place in self._places]
        pairs = zip(self._places, self._values, strict=True)
        dials = [Dial(place, value, self.tensor[index]) for index, (place, value) in enumerate(pairs)]
        try:
            for dial in dials:
                dial.place.table[dial.place.key] = dial
            yield
        finally:
            self.is_pinned = any(d.was_read or d.place.table[d.place.key] is not d for d in dials)
            for place, number in zip(self._places, numbers, strict=True):
                place.table[place.key] = number
