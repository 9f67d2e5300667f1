"""Try the fast path; if that fails, see that the original has run exactly once, and say why."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from compilefast.counters import Counters
from compilefast.errors import Deferred, Unsettled, is_ours, reason_of
from compilefast.runtime.call import Call

_this_thread = threading.local()


class Original:
    """The call as the caller made it. However often it is asked for, it runs once."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._result: Any = None
        self.has_run = False
        self.has_failed = False
        self.before: Call | None = None  # its arguments as they were, once it has been watched and passed

    def __call__(self) -> Any:
        if not self.has_run:
            self.has_failed = True
            self._result = self._function()
            self.has_run, self.has_failed = True, False
        return self._result


def run_or_fall_back(fast: Callable[[], Any], original: Original, counters: Counters) -> Any:
    counters.count("calls")
    try:
        result = fast()
    except Exception as error:
        if original.has_failed or not is_ours(error):
            raise
        reason, warn = reason_of(error), not isinstance(error, Unsettled)
        if not isinstance(error, Deferred):
            counters.refuse_if_strict(reason)
    else:
        counters.count("fast_calls")
        return result
    # Outside the handler, whose traceback would keep the failed attempt's memory. If the arguments
    # were at fault, this raises eager's own error, and there was no fallback to speak of.
    result = original()
    counters.count_fallback(reason, warn)
    return result


@contextmanager
def inner_modules_in_eager() -> Iterator[None]:
    """While a module is watched or recorded, a compiled one that it calls is just a part of it."""
    outer = runs_in_eager()
    try:
        _this_thread.runs_in_eager = True
        yield
    finally:
        _this_thread.runs_in_eager = outer


def runs_in_eager() -> bool:
    return getattr(_this_thread, "runs_in_eager", False)
