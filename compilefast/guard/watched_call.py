"""Watch an ordinary call, in this thread alone, for the Python code that it runs."""

import sys
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any

from compilefast.errors import Deferred, handles_signal
from compilefast.graph.errands import Errand
from compilefast.guard.trust import is_foreign_extension, is_library, is_opaque, is_trusted


class Evidence:
    def __init__(self, vouched: Collection[CodeType] = ()) -> None:
        self._vouched = vouched
        self.foreign: str | None = None  # the name of the first untrusted function that ran
        self.library_code: list[tuple[CodeType, dict[str, Any]]] = []  # each with its globals
        self._judged: dict[int, CodeType] = {}  # by address, since hashing a code object reads all of it

    def observe(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if id(frame.f_code) not in self._judged:
                self._judge(frame)
        elif event == "c_call" and is_foreign_extension(function.__module__) and not _is_an_aside(frame):
            self.meet_foreign(f"{function.__module__}.{function.__name__}")

    def meet_foreign(self, name: str) -> None:
        """It is about to run."""
        self.foreign = self.foreign or name

    def meet_library(self, frame: FrameType) -> None:
        self.library_code.append((frame.f_code, frame.f_globals))

    def trusts(self, frame: FrameType) -> bool:
        return is_trusted(frame.f_code, frame.f_globals)

    def _judge(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is Errand.offer.__code__:
            frame.f_locals["self"].run()
            return
        is_vouched = bool(self._vouched) and code in self._vouched
        if not is_vouched and not self.trusts(frame):
            if self.foreign is None and _is_an_aside(frame):
                return  # the same code may yet run as part of the call
            self.meet_foreign(code.co_qualname)
        elif is_vouched or is_library(code):
            if _is_an_aside(frame):
                return
            self.meet_library(frame)
        self._judged[id(code)] = code


def watch(function: Callable[[], Any], evidence: Evidence) -> Any:
    """Call `function`. What it ran is in `evidence` afterwards, also if it raises."""
    # A profiler's or debugger's hook cannot always be put back, so this takes the one that is free.
    hooks = ((sys.getprofile, sys.setprofile), (sys.gettrace, sys.settrace))
    install: Any = next((setter for getter, setter in hooks if getter() is None), None)
    if install is None:
        raise Deferred("a call cannot be watched while both a profiler and a debugger are attached")
    try:
        install(evidence.observe)
        return function()
    finally:
        install(None)


def unwatched(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For what a replay calls as it is."""
    return function(*args, **kwargs)


def _is_an_aside(frame: FrameType | None) -> bool:
    """Whether it runs unwatched, or for an import, a log message or a signal that happened to come now."""
    while frame and frame.f_code is not watch.__code__:
        if frame.f_code is unwatched.__code__ or is_opaque(frame.f_code) or _may_handle_signal(frame):
            return True
        frame = frame.f_back
    return False


def _may_handle_signal(frame: FrameType) -> bool:
    return not is_trusted(frame.f_code, frame.f_globals) and handles_signal(frame, frame.f_back)
