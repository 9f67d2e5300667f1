"""Watching a pipeline from outside its models, where a hook would change how they are compiled."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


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

    # Past diffusers' and torch's `__setattr__`.
    attributes, had_own = vars(owner), name in vars(owner)
    attributes[name] = wrapper
    try:
        yield
    finally:
        del attributes[name]
        if had_own:
            attributes[name] = method


@contextmanager
def calls_intercepted(pipe: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route a component's calls through ``around(module, *args, **kwargs)``, if `pipe` has that component.

    A property on the class leaves the pipeline holding its own module, so no variant sees it swapped.
    """
    if vars(pipe).get(name) is None:
        yield
        return

    def read(owner: Any) -> Any:
        module = vars(owner)[name]
        return _StandIn(module, functools.partial(around, module)) if owner is pipe else module

    def unwatched(free_hooks: Callable[[], None]) -> None:
        """Model offloading puts its hooks on again after each image, and has to find the module itself."""
        with mock.patch.object(type(pipe), name, property(lambda owner: vars(owner)[name])):
            free_hooks()

    watched = property(read, lambda owner, module: vars(owner).update({name: module}))
    with (
        mock.patch.object(type(pipe), name, watched, create=True),
        intercepted(pipe, "maybe_free_model_hooks", unwatched),
    ):
        yield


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
