"""The exceptions of the fast path, and how they are told from other people's."""

import sys
import traceback
from types import FrameType

__all__ = ["FallbackError", "ParallelError", "Unsupported"]

_OUR_SOURCES = sys.stdlib_module_names | {"compilefast", "torch", "triton", "numpy"}


class Unsupported(Exception):
    """This call cannot be accelerated safely. The message is the reason that `stats` shows."""


class Obstructed(Unsupported):
    """Something in the module rules a recording out, for any call."""


class Failed(Unsupported):
    """Our own work cannot be done for a call like this one, nor for its parts."""


class NotInference(Unsupported):
    """More is expected from this call than its result. That goes for each part of it, too."""


class Deferred(Unsupported):
    """This call runs in eager, but a later one like it may be fast. `strict` lets it pass."""


class Unsettled(Deferred):
    """The call changed its module, as one that fills a cache does. It is no cause for a warning yet."""

    PREFIX = "a first call"


class FallbackError(RuntimeError):
    """Raised under `strict=True`, where a call would otherwise have left the fast path."""


class ParallelError(RuntimeError):
    """The ranks cannot go on together. Every rank that is still there raises it."""


def reason_of(error: Exception) -> str:
    """One short line that groups equal causes together."""
    if isinstance(error, Unsupported):
        return str(error)
    first_sentence = str(error).strip().split("\n")[0].split(". ")[0]
    return f"{type(error).__name__}: {first_sentence[:160]}"


def is_ours(error: BaseException) -> bool:
    """Whether our own work failed. A signal handler or another thread can raise in the middle of it."""
    if isinstance(error, TimeoutError | FallbackError | ParallelError) or not isinstance(error, Exception):
        return False
    if type(error).__module__.partition(".")[0] not in _OUR_SOURCES:
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(map(handles_signal, frames[1:], frames)):
        return False
    return error.__cause__ is None or is_ours(error.__cause__)  # compilers wrap whatever stops them


def handles_signal(frame: FrameType, interrupted: FrameType | None) -> bool:
    """A handler, whatever kind of callable it is, is given the frame that it interrupts."""
    given = (value if type(value) is tuple else (value,) for value in frame.f_locals.values())
    return interrupted is not None and any(item is interrupted for items in given for item in items)
