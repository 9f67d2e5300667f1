"""While a denoiser is recorded, each of its blocks that is like an earlier one takes that one's graph.

A transformer's blocks stay whole, and are rewritten once. A UNet's gain by what the passes fuse across their
ends, so they are written out half way.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from compilefast.engines.dials import Dial
from compilefast.engines.first_call import Edits
from compilefast.engines.interception import Handler, Slot, outermost_slot
from compilefast.errors import Unsupported
from compilefast.graph.blocks import Block, call_block, record_block
from compilefast.graph.errands import as_errand
from compilefast.graph.recorder import active_recorder
from compilefast.guard.arguments import describe_call
from compilefast.guard.rules import Rules
from compilefast.guard.snapshot import Snapshot
from compilefast.runtime.call import Call

FEWEST_ALIKE = 3  # Passes see no further than a block's ends, so for fewer it is not worth it.
FEWEST_WRITTEN_OUT = 4  # in one stack. A block's snapshot takes half as long as its recording.


class AlikeBlocks:
    """It lives as long as the snapshot of their model does."""

    def __init__(self, rules: Rules) -> None:
        self._rules = replace(rules, allows_holes=False, allows_hooks=False)
        self._snapshots: dict[nn.Module, Snapshot] = {}

    @as_errand
    def stand_ins(self, model: nn.Module, are_whole: bool) -> list[tuple[Slot, Handler]]:
        """For one recording."""
        known: dict[Hashable, Block | None] = {}
        stacks = model.children() if are_whole else _deep_stacks(model)
        blocks = dict.fromkeys(block for stack in stacks for block in self._of(stack))
        return [(outermost_slot(b), functools.partial(self._call, b, known, are_whole)) for b in blocks]

    def _of(self, stack: nn.Module) -> Iterator[nn.Module]:
        members = dict.fromkeys(stack) if type(stack) is nn.ModuleList else {}
        blocks = [b for b in members if "forward" not in vars(b) and next(b.children(), None) is not None]
        if len(blocks) >= FEWEST_ALIKE:
            for block in blocks:
                if block not in self._snapshots:
                    self._snapshot(block)
            kinds = Counter(_kind(self._snapshots[block]) for block in blocks)
            yield from (b for b in blocks if kinds[_kind(self._snapshots[b])] >= FEWEST_ALIKE)

    @as_errand
    def _snapshot(self, block: nn.Module) -> Snapshot:
        """The model may change its blocks for the length of its call, as with a LoRA's scale."""
        if block not in self._snapshots or not self._snapshots[block].still_holds(block):
            self._snapshots[block] = Snapshot(block, self._rules)
        return self._snapshots[block]

    def _call(
        self,
        module: nn.Module,
        known: dict[Hashable, Block | None],
        is_whole: bool,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        recorder, block = active_recorder.get(), None
        with recorder.paused():
            try:
                snapshot, call = self._snapshot(module), describe_call(args, kwargs)
                scales = [place.table[place.key] for place in snapshot.weights.scales.places]
                weights = [*snapshot.weights.tensors, *(s.tensor for s in scales if type(s) is Dial)]
                key = _kind(snapshot), call.signature, tuple(map(_as_key, scales))
                if key not in known and not snapshot.refusal:
                    known[key] = None
                    recorded = _record(forward, weights, call, is_whole)
                    # A block that has read a dial holds its number, which the next block's need not have.
                    known[key] = recorded if key[-1] == tuple(map(_as_key, scales)) else None
                    if not snapshot.still_holds(module):
                        recorder.refusal = recorder.refusal or "a block changes itself"
                block = known.get(key)
            except Unsupported:
                pass  # If the reason holds for the whole model too, its own recording meets it now.
        if block is None:
            return forward(*args, **kwargs)
        return call_block(recorder, block, [*weights, *call.tensors])


def _deep_stacks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_stack = type(child) is nn.ModuleList and len(child) >= FEWEST_WRITTEN_OUT
        yield from [child] if is_stack and len(set(map(type, child.children()))) == 1 else _deep_stacks(child)


def _kind(snapshot: Snapshot) -> Hashable:
    return snapshot.structure, snapshot.weights.ranks


def _as_key(scale: Any) -> Hashable:
    """Nothing for a dial that has only multiplied."""
    if type(scale) is not Dial:
        return repr(scale)
    return (repr(scale.value),) if scale.was_read else None


def _record(forward: Callable[..., Any], weights: list[Tensor], call: Call, is_whole: bool) -> Block | None:
    edited = []

    def function(*tensors: Tensor) -> Any:
        own = call.on(tensors)
        edits, (args, kwargs) = Edits(own), own.arguments
        result = forward(*args, **kwargs)
        edited.append(edits.found())
        return result

    block = record_block(function, weights, call.tensors, is_whole)
    return None if any(edited) else block
