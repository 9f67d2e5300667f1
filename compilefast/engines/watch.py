"""The current snapshot of one module, taken again whenever the guard finds a change."""

from torch import nn

from compilefast.components import why_unsupported
from compilefast.engines.layout import restore_layout, to_channels_last
from compilefast.errors import Unsupported
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.runtime.guard import Snapshot


class Watch:
    def __init__(self, channels_last: bool) -> None:
        self._channels_last = channels_last
        self._snapshot: Snapshot | None = None
        self._refusal: str | None = None

    @property
    def latest(self) -> Snapshot | None:
        """The snapshot of the previous call, unchecked."""
        return None if self._refusal else self._snapshot

    def current(self, module: nn.Module) -> Snapshot:
        if self._snapshot is None or not self._snapshot.still_holds(module):
            with garbage_collection_paused():
                self._snapshot = self._take(module)
        if self._refusal:
            raise Unsupported(self._refusal)
        return self._snapshot

    def _take(self, module: nn.Module) -> Snapshot:
        snapshot = Snapshot(module)
        self._refusal = snapshot.foreign or why_unsupported(snapshot.classes)
        if self._refusal:
            restore_layout(module)  # custom code may count on eager's strides
        elif self._channels_last:
            to_channels_last(module)
        return snapshot if snapshot.still_holds(module) else Snapshot(module)
