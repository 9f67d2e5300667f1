"""Watching a pipeline from outside its models, where a hook would change how they are compiled."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute for a while, past diffusers' and torch's ``__setattr__``."""
    attributes = vars(owner)
    previous = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = previous


@contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route a method's calls through ``around(method, *args, **kwargs)``, if `owner` has that method."""
    method = getattr(owner, name, None)
    if method is None:
        yield
        return

    @functools.wraps(method)  # pipelines read the signature of `scheduler.step`
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    with replaced(owner, name, wrapper):
        yield


def calls_intercepted(pipe: Any, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Route a component's calls through ``around(module, *args, **kwargs)``, if `pipe` has that component."""
    module = getattr(pipe, name, None)
    if module is None:
        return nullcontext()
    return replaced(pipe, name, _StandIn(module, functools.partial(around, module)))


class _StandIn:
    """Passes for `module` in a pipeline, but has its calls go to `call`."""

    def __init__(self, module: Any, call: Callable[..., Any]) -> None:
        self._module = module
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for the pipelines' isinstance checks
        return self._module.__class__
