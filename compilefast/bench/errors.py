"""The errors that the harness shows without a traceback, and its exit statuses."""

from collections.abc import Iterable

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_UNFINISHED, EXIT_BUG, EXIT_INTERRUPTED = 1, 2, 3, 70, 130


class BadInput(ValueError):
    """A mistake in what the user gave. The message names the cause and the valid choices."""


class Unavailable(BadInput):
    """This machine cannot run a variant, whose rows are then skipped."""


def choose(what: str, value: object, choices: Iterable[str]) -> str:
    """Return the choice that `value` spells, whatever its letter case, and with ``_`` for ``-``."""
    by_spelling = {spelling(choice): choice for choice in choices}
    if isinstance(value, str) and spelling(value) in by_spelling:
        return by_spelling[spelling(value)]
    raise BadInput(f"unknown {what} {value!r:.80}; valid choices: {', '.join(by_spelling.values())}")


def spelling(name: str) -> str:
    return name.strip().casefold().replace("_", "-")
