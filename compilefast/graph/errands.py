"""Keep our own work out of a watch, whose hook would double its time.

Python reports nothing while that hook runs, so the hook itself does the work. Taking it off for a moment
would cost more: from 3.12 on, each switch rewrites all code that runs afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")


class Errand:
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self._outcome: list[tuple[Any, BaseException | None]] = []

    def offer(self) -> None:
        """A hook that sees this call may `run` the errand."""

    def run(self) -> None:
        try:
            self._outcome.append((self._work(), None))
        except BaseException as error:  # Raised in a hook, it would take the hook off.
            self._outcome.append((None, error))

    def result(self) -> Any:
        if not self._outcome:
            return self._work()
        result, error = self._outcome.pop()
        try:
            if error:
                raise error
            return result
        finally:
            del error  # Its traceback holds this frame, and so the recording's tensors.


def as_errand(function: Callable[Parameters, Value]) -> Callable[Parameters, Value]:
    """For a function that runs none of the model's code."""

    @functools.wraps(function)
    def offered(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
        errand = Errand(functools.partial(function, *args, **kwargs))
        errand.offer()
        return errand.result()

    return offered
