"""Watching a pipeline from outside its models, where a hook would change how they are compiled."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
