"""Record a call that has not been watched. That is no call of the caller's, and must leave no trace.

So it stops short of any custom code, a recording writes to no tensor, and attributes are put back.
"""

from collections.abc import Callable, Container
from types import FrameType

from torch import nn

from compilefast.errors import Unsupported
from compilefast.graph.record import Recording
from compilefast.guard.saved import Saved, undo
from compilefast.guard.snapshot import Snapshot
from compilefast.guard.trust import custom_code, is_model_code
from compilefast.guard.watched_call import Evidence, watch

_RECORDING_CODE = (
    "compilefast.graph.",
    "compilefast.pipelines.",
    "compilefast.runtime.",
    "compilefast.locks",
    "ctypes",
)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")  # part of their function


class ChangesItself(Unsupported):
    """The module was not as before, and has been put back."""


class _Stop(BaseException):
    """No library's `except` clause is meant for it."""


class _WaryEvidence(Evidence):
    def __init__(self, familiar: Container[int] | None) -> None:
        super().__init__()
        self._familiar = familiar

    def trusts(self, frame: FrameType) -> bool:
        return str(frame.f_globals.get("__name__")).startswith(_RECORDING_CODE) or super().trusts(frame)

    def meet_foreign(self, name: str) -> None:
        raise _Stop(custom_code(name))

    def meet_library(self, frame: FrameType) -> None:
        code = frame.f_code
        is_new = self._familiar is not None and id(code) not in self._familiar
        if is_new and code.co_name not in _COMPREHENSIONS and is_model_code(code):
            raise _Stop(f"no watched call has run {code.co_qualname}")


def record_warily(
    module: nn.Module,
    snapshot: Snapshot,
    record: Callable[[], Recording],
    familiar: Container[int] | None = None,
) -> Recording:
    """The snapshot holds now. Given the addresses of `familiar` code, it stops at any other layer's too."""
    saved = Saved([vars(module), *snapshot.holders])
    try:
        recording = watch(record, _WaryEvidence(familiar))
    except _Stop as stop:
        raise Unsupported(str(stop)) from None
    finally:
        if has_changed := not snapshot.has_same_objects(module):
            undo(saved.changes())
    if has_changed:
        raise ChangesItself("its call changes it")
    return recording
