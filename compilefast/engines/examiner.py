"""Decide, from a watched call, whether a module's calls of that kind can be replayed."""

import contextlib
import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from compilefast.engines.blocks import AlikeBlocks
from compilefast.engines.dials import Dials
from compilefast.engines.fallback import Original
from compilefast.engines.first_call import call_plainly, keep_arguments, record_call
from compilefast.engines.interception import Handler, Slot, intercepted, outermost_slot
from compilefast.engines.role import Role
from compilefast.errors import Unsettled, Unsupported
from compilefast.graph.holes import record_hole
from compilefast.graph.record import Recording
from compilefast.guard.arguments import describe_call, without_scale
from compilefast.guard.mixing import mixing_of
from compilefast.guard.rules import Rules
from compilefast.guard.snapshot import Snapshot, outline
from compilefast.guard.surroundings import Surroundings
from compilefast.guard.trust import custom_code
from compilefast.guard.walk import first_difference, path_to
from compilefast.guard.watched_call import Evidence, unwatched, watch
from compilefast.runtime.call import Call, Signature
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.runtime.occasion import Terms
from compilefast.runtime.scales import rounded
from compilefast.runtime.weights import Weights

_MOST_UNSETTLED = 64  # kinds of call that are remembered for changing the module
_LONGEST_PAUSE = 256


class Key(NamedTuple):
    structure: bytes
    signature: Signature
    surroundings: tuple[Hashable, ...]
    terms: Terms


class Restless(Unsupported):
    """The module changes under its own calls, so no key of its would be met again."""


@dataclass
class _Unrest:
    """Of one kind of call, whose latest watch saw it change the module."""

    reason: str | None = None  # from the second time in a row
    pause: int = 0  # calls between two watches, where the outline does not show the change
    unwatched: int = 0


class _WrittenState(NamedTuple):
    """What a snapshot's structure does not tell."""

    versions: list[int] | None
    scales: list[str]


class Examiner:
    def __init__(self, role: Role, rules: Rules, surroundings: Surroundings, is_region: bool = False) -> None:
        self._role = role
        self._rules = rules
        self._surroundings = surroundings
        self._is_region = is_region
        self._restless_since: int | None = None  # the outline before a call that is running now
        self._snapshot: Snapshot | None = None
        self._blocks = AlikeBlocks(rules)
        self._unsettled: dict[Signature, _Unrest] = {}
        self._outline: int | None = None  # as the latest of those calls left it
        self._is_changing = False  # whether that call changed it

    @property
    def latest(self) -> Snapshot | None:
        """The snapshot of the previous call, unchecked."""
        return None if self._snapshot is None or self._snapshot.refusal else self._snapshot

    def snapshot(self, module: nn.Module) -> Snapshot:
        self._snapshot = self._snapshot and self._snapshot.refreshed(module)
        if self._snapshot is None:
            self.let_go()
            with garbage_collection_paused():
                self._snapshot = Snapshot(module, self._rules)
        return self._snapshot

    def as_recorded(self, module: nn.Module, snapshot: Snapshot, call: Call) -> Call:
        """A LoRA's scale among its arguments is data, as those in the module are."""
        if not snapshot.knows_call_scale:
            return call
        return without_scale(call, self._role.keyword_with_scale(module))

    def key(self, snapshot: Snapshot, call: Call, terms: Terms, checked: bool = True) -> Key:
        changes = self._surroundings.changes() if checked else self._surroundings.latest_changes
        return Key(snapshot.structure, call.signature, changes, terms)

    def settled(self, call: Call) -> None:
        if self._unsettled:
            self._unsettled.pop(_kind_of(call), None)

    def refuse_if_restless(self, module: nn.Module, call: Call) -> None:
        """Spare such a module two walks and a watch at every call, until someone else changes it."""
        unrest = self._unsettled.get(_kind_of(call)) if self._unsettled else None
        if unrest and unrest.reason and self._outline == outline(module):
            unrest.unwatched += 1
            if self._is_changing or unrest.unwatched <= unrest.pause:
                self._restless_since = self._outline
                raise Restless(unrest.reason)

    def after_call(self, module: nn.Module, lets_go: bool) -> None:
        """`lets_go` is for a module whose weights are about to leave the card, and must not be held."""
        before, self._restless_since = self._restless_since, None
        if before is not None:
            self._outline = outline(module)
            self._is_changing = self._outline != before
        if lets_go and self._snapshot and self._snapshot.weights.tensors:
            self.let_go()

    def watch(self, module: nn.Module, snapshot: Snapshot, call: Call, original: Original) -> Evidence:
        """Make the original call, and raise unless it ran only trusted code and changed nothing."""
        before, evidence, state = (
            keep_arguments(call),
            Evidence(snapshot.vouched),
            _written_state(snapshot),
        )
        holes = [(outermost_slot(layer), unwatched) for layer in snapshot.weights.layers]
        try:
            with self._role.while_recorded(module, snapshot.classes), intercepted(holes):
                # A region has only its own part of a cache twice over.
                excess = call_plainly(functools.partial(watch, original, evidence), call, self._is_region)
        except torch.OutOfMemoryError:
            # It may be our memory that it lacked. If it has left no trace, it may as well not have begun.
            is_clean = not evidence.foreign and not self._change_since(snapshot, state, module)
            original.has_failed = not (is_clean and _are_as_before(call, before))
            raise
        self._surroundings.add(evidence.library_code)
        foreign = evidence.foreign and custom_code(evidence.foreign)
        if change := self._change_since(snapshot, state, module):
            raise self._note_change(module, call, foreign, change)
        self.settled(call)
        if foreign or excess:
            raise Unsupported(foreign or excess)
        original.before = before
        return evidence

    def record(self, module: nn.Module, snapshot: Snapshot, shares_blocks: bool, call: Call) -> Recording:
        def with_stand_ins(stand_ins: list[tuple[Slot, Handler]]) -> Recording:
            with self._role.while_recorded(module, snapshot.classes), intercepted(stand_ins):
                return _record_with_dials(module, snapshot.weights, call)

        layers = snapshot.weights.layers
        has_blocks = shares_blocks or (self._role.is_unet and not self._is_region)
        if has_blocks and not layers and (blocks := self._blocks.stand_ins(module, are_whole=shares_blocks)):
            with contextlib.suppress(Unsupported):  # the model may do more with them than a block allows for
                return with_stand_ins(blocks)
        handlers = (functools.partial(record_hole, n, mixing_of(layer)) for n, layer in enumerate(layers))
        return with_stand_ins(list(zip(map(outermost_slot, layers), handlers, strict=True)))

    def let_go(self) -> None:
        """Hold none of the module's weights or layers."""
        self._snapshot, self._blocks = None, AlikeBlocks(self._rules)

    def _change_since(self, before: Snapshot, state: _WrittenState, module: nn.Module) -> str | None:
        """The path of something that is not as it was. A value that gave way to an equal one is."""
        after = self.snapshot(module)
        if after.structure != before.structure:
            return first_difference(before.rows, after.rows) or "the module itself"
        now = _written_state(after)
        if now.scales != state.scales:
            return "an adapter's scale"
        states: Any = (
            zip(map(id, s.weights.tensors), s.weights.pointers, counts or s.tensor_rows, strict=True)
            for s, counts in ((before, state.versions), (after, now.versions))
        )
        changed = (row for row, old, new in zip(after.tensor_rows, *states, strict=True) if old != new)
        return next((path_to(after.rows, row) for row in changed), None)

    def _note_change(self, module: nn.Module, call: Call, foreign: str | None, change: str) -> Unsupported:
        self.let_go()  # it would keep the module's caches alive
        self._outline = outline(module)
        if len(self._unsettled) > _MOST_UNSETTLED:
            self._unsettled.clear()
        if not foreign and _kind_of(call) not in self._unsettled:
            self._unsettled[_kind_of(call)] = _Unrest()
            return Unsettled(f"{Unsettled.PREFIX} changed the module, as in filling a cache ({change})")
        unrest = self._unsettled.get(_kind_of(call)) or _Unrest()
        reason = foreign or unrest.reason or f"each call changes the module ({change})"
        self._unsettled[_kind_of(call)] = _Unrest(reason, min(4 * unrest.pause + 1, _LONGEST_PAUSE))
        return Restless(reason)


def _kind_of(call: Call) -> Signature:
    return call.as_given or call.signature


def _written_state(snapshot: Snapshot) -> _WrittenState:
    return _WrittenState(
        snapshot.weights.versions(), list(map(rounded, snapshot.weights.scales.read() or ()))
    )


def _record_with_dials(module: nn.Module, weights: Weights, call: Call) -> Recording:
    forward = functools.partial(type(module).forward, module)
    if not weights.scales.places:
        return record_call(forward, weights.tensors, call)
    devices = (tensor.device for tensor in (*call.tensors, *weights.tensors))
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    dials = Dials(weights.scales, call.scale, device)
    recording = record_call(dials.in_place()(forward), [*weights.tensors, dials.tensor], call)
    return replace(recording, scales=dials.tensor, is_pinned=dials.is_pinned)


def _are_as_before(call: Call, before: Call) -> bool:
    now, then = describe_call(*call.arguments), describe_call(*before.arguments)
    return now.signature == then.signature and all(map(torch.equal, now.tensors, then.tensors))
