"""Everything about a module that a recording depends on, and a quick check that none of it changed.

The check compares identities and addresses in bulk. Only when it fails is the module walked
again, and a state that was seen before (a LoRA switched back, say) then finds its program.
"""

import copy
import hashlib
import operator
from itertools import chain
from typing import Any

from torch import nn

from compilefast.guard.references import Identities, References
from compilefast.guard.rules import Rules
from compilefast.guard.saved import Saved
from compilefast.guard.values import Held, key_of
from compilefast.guard.walk import Walk, ignored_on, own_names_of
from compilefast.runtime.scales import Scales
from compilefast.runtime.weights import Weights
from compilefast.torch_internals import MODULE_CONTENTS, MODULE_HOOKS

_MOST_PAUSES = 20  # All of the module is checked after each, so with more its parts are faster.


class Snapshot:
    def __init__(self, module: nn.Module, rules: Rules | None = None) -> None:
        rules = rules or Rules()
        walk = Walk(module, rules)
        may_pause = rules.allows_pauses and walk.has_custom_code and not walk.refusal
        self.paused = list(filter(rules.why_paused, module.modules())) if may_pause else []
        self.why_paused = rules.why_paused(self.paused[0]) if self.paused else None
        self.kinds_paused_for = {
            type(each) for layer in self.paused for each in rules.library.helpers_of(layer)
        }
        self.holders = walk.holders
        self.saved = Saved(walk.holders if self.paused else ())
        # What rules a recording out, whatever a call would run.
        is_too_much = len(self.paused) > _MOST_PAUSES or module in self.paused
        self.refusal = self.why_paused if is_too_much else walk.refusal
        self.vouched = walk.vouched
        self.rows, self.tensor_rows = walk.rows, walk.tensor_rows
        self.has_custom_code = walk.has_custom_code
        # Equal for two states that record the same graph, whatever their weights' values, scales and ranks.
        digest = hashlib.blake2b(repr([(row.names, row.values) for row in walk.rows]).encode()).digest()
        self.structure = Structure(digest, Held(*walk.held))
        self.weights = Weights(
            walk.tensors, walk.holes, Scales(walk.scales, walk.inner_tables), walk.low_rank
        )
        # Whether a call's own scale does no more than multiply those.
        self.knows_call_scale = self.weights.scales.follow_call and not (
            walk.hides_call_scale or walk.has_custom_code
        )
        self.classes = frozenset(walk.classes)
        self.notes: dict[type, Any] = {}  # what others know of its layers, and must hold no longer than it
        # The root has to stay free to die, so it is asked at each check.
        # Regions put their stand-ins on the way to a refusal's cause.
        self._references = References(walk.holders, are_often_written=bool(walk.refusal))
        self._ignored, self._bindings = ignored_on(rules, is_root=True), walk.bindings
        self._root = Identities(self._contents_of(module))
        self._arrays, self._array_keys = walk.arrays, list(map(key_of, walk.arrays))
        self._hooks, self._hook_counts = walk.hooks, list(map(len, walk.hooks))

    def still_holds(self, module: nn.Module) -> bool:
        return self.refreshed(module) is self

    def refreshed(self, module: nn.Module) -> "Snapshot | None":
        """Itself if it still holds, or a copy if no more than the weights' addresses have changed."""
        if not self.has_same_objects(module) or not self.weights.have_their_form():
            return None
        if self.weights.are_in_place():
            return self
        moved = copy.copy(self)
        moved.weights = self.weights.where_they_are_now()
        return moved if moved.weights.devices == self.weights.devices else None

    def has_same_objects(self, module: nn.Module) -> bool:
        return (
            self._references.are_unchanged()
            and self._root.are_still(self._contents_of(module))
            and list(map(key_of, self._arrays)) == self._array_keys
            and self.weights.scales.read() is not None
        )

    def no_hook_was_added(self) -> bool:
        return list(map(len, self._hooks)) == self._hook_counts

    def _contents_of(self, module: nn.Module) -> tuple[Any, ...]:
        attributes = vars(module)
        names = (*own_names_of(tuple(attributes), self._ignored), *MODULE_CONTENTS)
        bound = (table.get(name) for table, name in self._bindings)
        return type(module), *names, *map(attributes.get, names), *bound


class Structure(bytes):
    """A digest, which keeps alive the objects whose addresses went into it."""

    held: Held

    def __new__(cls, digest: bytes, held: Held) -> "Structure":
        structure = super().__new__(cls, digest)
        structure.held = held
        return structure


def outline(module: nn.Module) -> int:
    """Most likely the same only while no layer's attributes or hooks change. It keeps nothing alive."""
    tables = operator.itemgetter(*MODULE_HOOKS)
    root, *layers = map(vars, module.modules())
    own = [value for name, value in root.items() if name != "forward"]  # that is stood in for at each call
    dicts = (table for layer in layers for table in (layer, *tables(layer)))
    return hash(tuple(map(id, chain(own, *(table.values() for table in dicts)))))
