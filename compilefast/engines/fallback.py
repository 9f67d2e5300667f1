"""Try the fast path; if that fails, see that the original has run exactly once, and say why."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from compilefast.counters import Counters
from compilefast.errors import (
    Deferred,
    Failed,
    NotInference,
    Obstructed,
    Unsettled,
    Unsupported,
    is_ours,
    reason_of,
)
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

    def put_within(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        function = self._function

        def within() -> Any:
            with context():
                return function()

        self._function = within


class Refusal(NamedTuple):
    """Why the fast path gave up. It holds no traceback, which would keep the failed attempt's memory."""

    reason: str
    kind: type[Exception] = Unsupported

    @property
    def is_failure(self) -> bool:
        return self.kind is Failed or not issubclass(self.kind, Unsupported)

    @property
    def is_lasting(self) -> bool:
        return issubclass(self.kind, Obstructed)

    @property
    def may_split(self) -> bool:
        """Whether parts of the call might do better."""
        return not self.is_failure and not issubclass(self.kind, NotInference | Deferred)

    def raise_if_strict(self, counters: Counters) -> None:
        if not issubclass(self.kind, Deferred):
            counters.refuse_if_strict(self.reason)

    def report(self, counters: Counters) -> None:
        counters.count_fallback(self.reason, warn=not issubclass(self.kind, Unsettled))


def refusal_of(error: Exception, original: Original) -> Refusal:
    """To be called in the handler. Someone else's error goes on its way."""
    if original.has_failed or not is_ours(error):
        raise
    return Refusal(reason_of(error), type(error))


def run_or_fall_back(
    fast: Callable[[], Any],
    original: Original,
    counters: Counters,
    by_regions: Callable[[Refusal], tuple[Any, Refusal | None]] | None = None,
) -> Any:
    """`by_regions` makes the original call, and returns its result, and a refusal unless it was fast."""
    counters.count("calls")
    refusal: Refusal | None = None
    try:
        result = fast()
    except Exception as error:
        refusal = refusal_of(error, original)
    if refusal and by_regions and refusal.may_split:
        result, refusal = by_regions(refusal)
    if refusal is None:
        counters.count("fast_calls")
        return result
    refusal.raise_if_strict(counters)
    # If the arguments were at fault, this raises eager's own error, and there was no fallback to speak of.
    result = original()
    refusal.report(counters)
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
