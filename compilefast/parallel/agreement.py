"""The ranks take each decision together, or one would wait in an exchange that another never comes to.

A call is a row of votes. At each, a rank either says what it is about to do, or leaves. If any leaves, that
was the call's last vote, and all do as it does: fall back, or raise.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from compilefast.errors import Deferred, Failed, ParallelError, Unsettled, Unsupported, is_ours, reason_of
from compilefast.parallel.mesh import Mesh

Value = TypeVar("Value")

_GOES_ON, _RAISES = "goes on", "raises"
_FALLBACKS: dict[str, type[Unsupported]] = {
    kind.__name__: kind for kind in (Unsettled, Deferred, Failed, Unsupported)
}
_LONGEST_QUOTE = 240


class _Outvoted(ParallelError):
    """Nothing on its way takes it for a fault of this rank's, or remembers it."""

    def __init__(self, fallback: Unsupported) -> None:
        self.fallback = fallback


class Agreement:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._is_open = False

    def call(self, function: Callable[[], Value], is_callers_error: Callable[[], bool]) -> Value:
        """`function` votes as it goes, and ends with `close`. If it raises before, this rank leaves."""
        with self.mesh.lock():
            self._is_open = True
            try:
                return function()
            except _Outvoted as outcome:
                raise outcome.fallback from None
            except Exception as error:
                if self._is_open:
                    self._leave(error, is_callers_error() or not is_ours(error))
                raise
            except BaseException as error:  # an interrupt may have come in the middle of anything
                if self._is_open:
                    self.mesh.break_off(f"it was stopped by {type(error).__name__}")
                raise

    def vote(self, subject: Mapping[str, str], facts: Any = None) -> list[Any]:
        """Every rank's `facts`, if all go on, and with the same `subject`."""
        digest = hashlib.blake2b(repr(sorted(subject.items())).encode(), digest_size=8).hexdigest()
        votes = self.mesh.tell([_GOES_ON, digest, facts])
        if all(vote[:2] == [_GOES_ON, digest] for vote in votes):
            return [vote[2] for vote in votes]
        self.close()
        _raise_if_any_does(votes)
        for rank, (verdict, reason, _) in enumerate(votes):
            if verdict != _GOES_ON:
                raise _Outvoted(_FALLBACKS[verdict](f"{reason} (on rank {rank})"))
        raise ParallelError(_difference(self.mesh.tell(dict(subject))))

    def close(self) -> None:
        self._is_open = False

    def _leave(self, error: Exception, raises: bool) -> None:
        self.close()
        if raises:
            self.mesh.tell([_RAISES, f"{type(error).__name__}: {error}", None])
            return
        verdict = next((name for name, kind in _FALLBACKS.items() if isinstance(error, kind)), "Failed")
        _raise_if_any_does(self.mesh.tell([verdict, reason_of(error), None]))


def _raise_if_any_does(votes: list[Any]) -> None:
    for rank, (verdict, reason, _) in enumerate(votes):
        if verdict == _RAISES:
            raise ParallelError(f"rank {rank} has raised {reason}")


def _difference(subjects: list[dict[str, str]]) -> str:
    first = subjects[0]
    rank, other = next((rank, subject) for rank, subject in enumerate(subjects) if subject != first)
    name = next(name for name in (*first, *other) if first.get(name) != other.get(name))
    ours, theirs = (subject.get(name, "nothing")[:_LONGEST_QUOTE] for subject in (first, other))
    sides = f"rank 0 has {ours}, rank {rank} has {theirs}"
    return f"all ranks must make the same calls, but they differ in {name}: {sides}"
