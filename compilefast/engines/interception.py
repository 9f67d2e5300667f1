"""Stand in for some layers' `forward`, for the length of one call and in its thread alone.

Nothing of ours stays on the layers, so copies, pickles and other people's patches never meet it.
"""

import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from compilefast.guard.rules import why_custom

Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]  # is given what it replaces


class Slot(NamedTuple):
    """Where a `forward` is looked up when it is called."""

    table: dict[str, Any]
    name: str
    forward: Callable[..., Any]


class _StandIn:
    def __init__(self, forward: Callable[..., Any], handler: Handler) -> None:
        self.__wrapped__ = forward
        self.handler: Handler | None = handler
        self._thread = threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A hook that was put on meanwhile may keep it for good.
        if self.handler is None or self._thread != threading.get_ident():
            return self.__wrapped__(*args, **kwargs)
        return self.handler(self.__wrapped__, args, kwargs)


def outermost_slot(layer: nn.Module) -> Slot:
    return Slot(vars(layer), "forward", layer.forward)


def innermost_slot(layer: nn.Module, places: Iterable[tuple[dict[str, Any], str]]) -> Slot | None:
    """The class's own `forward`, if it is bare, or under a library's wrappers that keep it in such a place.

    Anyone else's wrapper may keep it and never call it.
    """
    if "forward" not in vars(layer) or _is_own_forward(layer.forward, layer):
        return outermost_slot(layer)
    if why_custom([layer.forward], ()):
        return None
    slots = (Slot(table, name, table[name]) for table, name in places if name in table)
    return next((slot for slot in slots if _is_own_forward(slot.forward, layer)), None)


@contextmanager
def intercepted(handlers: Iterable[tuple[Slot, Handler]]) -> Iterator[None]:
    installed: list[tuple[Slot, _StandIn, bool]] = []
    try:
        for slot, handler in handlers:
            installed.append((slot, _StandIn(slot.forward, handler), slot.name in slot.table))
            slot.table[slot.name] = installed[-1][1]
        yield
    finally:
        for slot, stand_in, was_there in reversed(installed):
            stand_in.handler = None
            if slot.table.get(slot.name) is stand_in:
                if was_there:
                    slot.table[slot.name] = slot.forward
                else:
                    del slot.table[slot.name]


def _is_own_forward(value: Any, layer: nn.Module) -> bool:
    while isinstance(value, _StandIn) and value.handler is None:
        value = value.__wrapped__
    is_method = isinstance(value, types.MethodType)
    return is_method and value.__self__ is layer and value.__func__ is type(layer).forward
