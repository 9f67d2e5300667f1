"""Try the fast path; if that fails for any reason, run the original and say why."""

from collections.abc import Callable
from typing import Any

from compilefast.counters import Counters
from compilefast.errors import FallbackError, reason_of


def run_or_fall_back(fast: Callable[[], Any], original: Callable[[], Any], counters: Counters) -> Any:
    counters.count("calls")
    try:
        result = fast()
    except FallbackError:
        raise
    except Exception as error:
        reason = reason_of(error)
        counters.refuse_if_strict(reason)
    else:
        counters.count("fast_calls")
        return result
    # Outside the handler, whose traceback would keep the failed attempt's memory. If the arguments
    # were at fault, this raises eager's own error, and there was no fallback to speak of.
    result = original()
    counters.count_fallback(reason)
    return result
