"""What can be told of a layer before any call: whether a recording could hold it."""

import functools
import types
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from compilefast.guard.trust import custom_code, is_trusted, is_trusted_builtin
from compilefast.torch_internals import forward_hooks, is_torch_compiled


@dataclass(frozen=True)
class View:
    """As much of a layer as its `forward` reads, in place of all its attributes."""

    parts: dict[str, Any]  # some are a `Scale`
    holders: list[Any] = field(default_factory=list)  # what the parts were chosen by, or taken from
    inner_tables: list[tuple[Any, Any]] = field(default_factory=list)  # as `Scales` takes them
    low_rank: dict[nn.Module, int] = field(default_factory=dict)  # with the rank's dimension in its weight


class Library:
    """What has to be known of the library that a model comes from. The defaults know nothing."""

    bookkeeping: tuple[str, ...] = ()  # attributes of its layers that no `forward` reads
    wrapping: tuple[str, ...] = ()  # and those in which it keeps its wrappers around one
    adapter_records: tuple[str, ...] = ()  # and those in which a model lists its adapters

    def why_wrapped(self, layer: nn.Module) -> str | None:
        """What it has put around this layer's `forward`, in the user's terms."""
        return None

    def why_unsupported(self, layer: nn.Module) -> str | None:
        """A reason, in the user's terms, not to record this layer's own `forward`."""
        return None

    def helpers_of(self, layer: nn.Module) -> Iterable[Any]:
        """Callables that the layer's `forward` is sure to run."""
        return ()

    def holds_own_weights(self, layer: nn.Module) -> bool:
        """Whether the layer fetches, casts or unpacks its weights at each call, and does nothing else."""
        return False

    def gives_like_its_input(self, layer: nn.Module) -> bool:
        """Whether the layer, whatever its helpers, is expected to return one tensor like its first."""
        return False

    def view_of(self, layer: nn.Module, parts: dict[str, Any]) -> View | None:
        """For an adapter's layer that it knows well. `parts` are its attributes."""
        return None

    def follows_call_scale(self, layer: nn.Module) -> bool:
        """Whether a scale that its model is called with changes the layer."""
        return False


@dataclass(frozen=True)
class Rules:
    library: Library = field(default_factory=Library)
    trusted: tuple[Any, ...] = ()
    allows_holes: bool = False
    # A library's hook may leave its findings with a caller, so that has to be in the recording too.
    allows_hooks: bool = True
    allows_views: bool = False
    allows_pauses: bool = False
    # The classes of helpers that have done more, in a pause, than compute a result.
    meddlers: weakref.WeakSet[type] = field(default_factory=weakref.WeakSet, compare=False)

    @property
    def takes_views(self) -> bool:
        """Vouched code may read what the library's own does not."""
        return self.allows_views and not self.trusted

    def is_hole(self, layer: nn.Module) -> bool:
        return self.allows_holes and self.library.holds_own_weights(layer) and not forward_hooks(layer)

    def why_paused(self, layer: nn.Module) -> str | None:
        """If a program can stop at this layer for its helpers' custom code, that code."""
        helpers = self.library.helpers_of(layer)
        # A rehearsal could not take back what vouched code does.
        if not helpers or not self.allows_pauses or self.trusted or self.has_meddled(layer):
            return None
        return why_custom(helpers, ()) if self.library.gives_like_its_input(layer) else None

    def has_meddled(self, layer: nn.Module) -> bool:
        return bool(self.meddlers) and any(
            type(each) in self.meddlers for each in self.library.helpers_of(layer)
        )

    def why_not_around(self, layer: nn.Module, vouched: Collection[types.CodeType]) -> str | None:
        """Against what runs around an inner layer's `forward`."""
        if isinstance(layer, torch.jit.ScriptModule) or is_torch_compiled(layer):
            return f"a submodule is compiled on its own ({type(layer).__name__})"
        hooks = forward_hooks(layer)
        reason = self.library.why_wrapped(layer) or why_custom([*hooks, vars(layer).get("forward")], vouched)
        return reason or ("a layer has a hook" if hooks and not self.allows_hooks else None)

    def why_not_inside(self, layer: nn.Module, vouched: Collection[types.CodeType]) -> str | None:
        if isinstance(layer, torch.jit.ScriptModule):
            return f"a submodule is compiled on its own ({type(layer).__name__})"
        code = type(layer).forward, *(() if self.why_paused(layer) else self.library.helpers_of(layer))
        return self.library.why_unsupported(layer) or why_custom(code, vouched)


def has_custom_wrapper(layer: nn.Module) -> bool:
    return why_custom([*forward_hooks(layer), vars(layer).get("forward")], ()) is not None


def is_custom(value: Any, vouched: Collection[types.CodeType]) -> bool:
    """Whether calling it runs untrusted Python."""
    function = value if isinstance(value, types.FunctionType) or not callable(value) else type(value).__call__
    return (
        isinstance(function, types.FunctionType)
        and not is_trusted(function.__code__, function.__globals__)
        and function.__code__ not in vouched
    )


def why_custom(callables: Iterable[Any], vouched: Collection[types.CodeType]) -> str | None:
    for each in callables:
        while isinstance(each, functools.partial | types.MethodType):
            each = each.func if isinstance(each, functools.partial) else each.__func__
        # A function written in C runs unwatched.
        is_unwatched = isinstance(each, types.MethodWrapperType) or (
            isinstance(each, types.BuiltinFunctionType) and not is_trusted_builtin(each)
        )
        if is_unwatched:
            return custom_code(each.__qualname__)
        if is_custom(each, vouched):
            function: Any = each if isinstance(each, types.FunctionType) else type(each).__call__
            return custom_code(function.__code__.co_qualname)
    return None
