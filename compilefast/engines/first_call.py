"""A call of a new kind is made as the caller made it. Only if that left no other trace is it recorded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from compilefast.engines.fallback import inner_modules_in_eager
from compilefast.errors import Deferred
from compilefast.graph.record import Recording, exact_copy, record
from compilefast.guard.modes import modes
from compilefast.guard.values import key_of
from compilefast.runtime.call import Call
from compilefast.runtime.capture import caller_is_capturing
from compilefast.torch_internals import tree_flatten


def keep_arguments(call: Call) -> Call:
    """The call as it is now, safe from whatever it is about to do to its arguments."""
    if caller_is_capturing():
        raise Deferred("a call of this kind came first inside the caller's own CUDA graph capture")
    return call.on(list(map(exact_copy, call.tensors)))


def call_plainly(original: Callable[[], Any], call: Call, may_keep_caches: bool = False) -> str | None:
    """Make the call. Returns what it did that no replay can do."""
    modes_before, edits = modes(), Edits(call)
    with inner_modules_in_eager():
        result = original()
    if modes() != modes_before:
        return "it leaves grad mode, autocast or another switch changed"
    if any(isinstance(leaf, Tensor) and leaf.grad_fn for leaf in tree_flatten(result)[0]):
        return "gradients are needed (it turns them on itself)"
    return edits.why_unrepeatable(may_keep_caches)


def record_call(function: Callable[..., Any], weights: list[Tensor], call: Call) -> Recording:
    """Its result is a pair: what `function` returns, and its edits of its lists and dicts."""
    found: dict[int, Any] = {}

    def forward(*tensors: Tensor) -> tuple[Any, dict[int, Any]]:
        own = call.on(tensors)
        edits = Edits(own)
        args, kwargs = own.arguments
        result = function(*args, **kwargs)
        found.update(edits.found())
        return result, found

    with inner_modules_in_eager():
        recording = record(forward, weights, call.tensors)
    return replace(recording, edits_containers=bool(found))


class Edits:
    def __init__(self, call: Call) -> None:
        self._given = set(map(id, call.tensors))
        self._containers = call.containers()
        self._before = list(map(_items, self._containers))

    def found(self) -> dict[int, Any]:
        """The containers that have changed, by number."""
        return {
            index: container
            for index, (container, before) in enumerate(zip(self._containers, self._before, strict=True))
            if list(map(id, _items(container))) != list(map(id, before))
        }

    def why_unrepeatable(self, may_keep_caches: bool) -> str | None:
        """New tensors in a container are a cache. A replay holds the old and the new at once.

        A video's last frames are worth that: what a VAE does outside its regions, it does at full size.
        """
        changed = self.found()
        items = (item for container in changed.values() for item in _items(container))
        kept = [item for item in items if id(item) not in self._given and not key_of(item)]
        if not all(isinstance(item, Tensor) and (may_keep_caches or item.ndim == 5) for item in kept):
            return "it keeps a cache in a list or dict that it is given"
        if changed and len(set(map(id, self._containers))) < len(self._containers):
            return "it writes to a list or dict that it is given twice"
        return None


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
