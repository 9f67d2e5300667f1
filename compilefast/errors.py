"""The two exceptions of the fast path."""


class Unsupported(Exception):
    """This call cannot be accelerated safely. The message is the reason that `stats` shows."""


class FallbackError(RuntimeError):
    """Raised under `strict=True`, where a call would otherwise have left the fast path."""


def reason_of(error: Exception) -> str:
    """One short line that groups equal causes together."""
    if isinstance(error, Unsupported):
        return str(error)
    first_sentence = str(error).strip().split("\n")[0].split(". ")[0]
    return f"{type(error).__name__}: {first_sentence[:160]}"
