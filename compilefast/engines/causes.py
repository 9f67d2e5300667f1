"""Why a call needed a recording, in words, and whether recordings are still paying for themselves."""

from collections import deque

from compilefast.engines.examiner import Key
from compilefast.errors import Deferred
from compilefast.guard.snapshot import Snapshot
from compilefast.guard.walk import Row, first_difference
from compilefast.runtime.call import Call

_MOST_UNPAID = 16
# For one recording. A new size needs only one: few-step pipelines give no more, and sizes come back.
_REPLAYS_THAT_PAY = 4


class History:
    def __init__(self, once_an_image: bool = False) -> None:
        self._once_an_image = once_an_image  # then a size is worth a recording however rarely it comes
        self._latest: tuple[Key, list[Row], bytes] | None = None  # with the adapters' ranks
        self._unpaid = 0.0
        self._paid_by_replay = 1.0
        self._shapes: list[tuple[int, ...]] = []  # of the latest call that needed a recording
        self._passed_over: deque[Key] = deque(maxlen=2 * _REPLAYS_THAT_PAY)

    def ran(self, key: Key, snapshot: Snapshot, is_replay: bool) -> None:
        self._latest = key, snapshot.rows, snapshot.weights.ranks
        self._unpaid = max(0.0, self._unpaid - self._paid_by_replay) if is_replay else self._unpaid + 1

    def cause(self, key: Key, snapshot: Snapshot) -> str:
        """What sets this call apart from the one before it."""
        if self._latest is None:
            return "the first call"
        before, rows_before, ranks_before = self._latest
        found = []
        if key.structure != before.structure:
            found.append(f"the module changed ({first_difference(rows_before, snapshot.rows)})")
        elif snapshot.weights.ranks != ranks_before:
            found.append("a LoRA of another rank")
        for words, old, new in (
            ("other arguments", before.signature.arguments, key.signature.arguments),
            ("other settings", before.signature.switches, key.signature.switches),
            ("a library changed", before.surroundings, key.surroundings),
        ):
            if names := sorted({entry[0] for entry in set(old) ^ set(new)}):  # type: ignore[index]
                found.append(f"{words} ({', '.join(names)})")
        return "; ".join(found) or "other values or scales read on the host, or a smaller budget"

    def require_prospect(self, key: Key, cause: str, call: Call) -> None:
        """A recording takes as long as many eager calls. Stop making them for calls that never recur."""
        shapes = [tuple(tensor.shape) for tensor in call.tensors]
        is_new_size, self._shapes = shapes != self._shapes, shapes
        self._paid_by_replay = 1.0 if is_new_size else 1 / _REPLAYS_THAT_PAY
        if is_new_size and self._once_an_image:
            self._unpaid = 0.0
        if self._unpaid >= _MOST_UNPAID:
            self._passed_over.append(key)
            if self._passed_over.count(key) < _REPLAYS_THAT_PAY:
                raise Deferred(f"nearly every call would need a recording of its own: {cause}")
