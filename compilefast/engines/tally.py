"""What became of one call that ran by regions, and how `explain` tells it."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field

from compilefast.engines.fallback import Refusal

_MOST_NAMED = 8


@dataclass
class Tally:
    """Work is measured in the weights of the layers that the call went through."""

    fused: int = 0
    in_python: int = 0
    regions: list[str] = field(default_factory=list)  # by their paths
    refused: dict[str, str] = field(default_factory=dict)  # path: reason
    failure: Refusal | None = None  # the first of our own errors

    @property
    def share(self) -> float:
        return self.fused / max(1, self.fused + self.in_python)

    def ran_in_python(self, path: str, size: int, reason: str) -> None:
        """For a layer within a region."""
        self.fused -= size
        self.in_python += size
        self.refused[path] = reason

    def describe(self, cause: str) -> str:
        """`cause` is why the whole could not be replayed."""
        by_reason: dict[str, list[str]] = defaultdict(list)
        for path, reason in self.refused.items():
            by_reason[reason].append(path)
        return "\n".join(
            (
                f"the latest call ran by regions, {self.share:.0%} of it fused, since {cause}",
                f"fused: {_grouped(*self.regions)}",
                *(f"in Python: {_grouped(*paths)}, since {reason}" for reason, paths in by_reason.items()),
            )
        )


@functools.lru_cache(maxsize=64)  # every step asks
def _grouped(*paths: str) -> str:
    """Numbered layers that are alike stand as one."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for path in dict.fromkeys(paths):
        kinds[re.sub(r"\b\d+\b", "*", path)].append(path)
    names = [found[0] if len(found) == 1 else f"{kind} ({len(found)})" for kind, found in kinds.items()]
    rest = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return ", ".join([*names[:_MOST_NAMED], *rest])
