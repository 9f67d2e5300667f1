"""The keys that put a variant on several ranks: `ranks`, `split` and `rehearsal`."""

import math
import re
from dataclasses import replace
from typing import Any

from compilefast.bench.errors import BadInput, choose, spelling
from compilefast.bench.variants import COMPILEFAST, Variant

AUTO = "auto"
MAX_RANKS = 64
_DEGREES = ("guidance", "sequence", "patches")

Split = dict[str, int] | str


def checked_split(value: object) -> Split:
    """`auto`, or the arguments of `compilefast.Parallel`: as a table, or as words like ``patches=2``."""
    if isinstance(value, dict):
        value = [f"{name}={count}" for name, count in value.items()]
    words = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    if spelling(words) == AUTO:
        return AUTO
    split: dict[str, int] = {}
    for word in re.split(r"[\s,]+", re.sub(r"\s*=\s*", "=", words).strip(", \t\n")):
        if not (match := re.fullmatch(r"([\w-]+)=([0-9]{1,4})", word)):
            raise BadInput(f"{word!r:.80} is not valid; give {AUTO}, or degrees as in: guidance=2 patches=2")
        if (name := choose("degree", match[1], (*_DEGREES, "stale_after"))) in split:
            raise BadInput(f"{name} is given twice")
        split[name] = int(match[2])
    return split


def on_ranks(
    variant: Variant, ranks: int | None = None, split: Split | None = None, rehearsal: bool = False
) -> Variant:
    """`split` defaults to `auto`, and `ranks` to what it takes. A user's function does its own splitting."""
    if not (ranks or split or rehearsal):
        return variant
    if split and variant.function != COMPILEFAST:
        raise BadInput("split is not valid beside function, which has to split the model itself; give ranks")
    degrees = split if isinstance(split, dict) else {}
    taken = math.prod(degrees.get(name, 1) for name in _DEGREES) if degrees else ranks
    if taken is None:
        raise BadInput("give ranks, or a split with its degrees, as in: guidance=2 patches=2")
    if not 2 <= taken <= MAX_RANKS or ranks not in (None, taken):
        raise BadInput(
            f"the split {text_of(degrees)} takes {taken} ranks, not {ranks or f'2 to {MAX_RANKS}'}"
        )
    options = variant.options | ({"parallel": split or AUTO} if variant.function == COMPILEFAST else {})
    lossy = variant.lossy or "stale_after" in degrees
    return replace(variant, options=options, ranks=taken, is_rehearsal=rehearsal, lossy=lossy)


def name_of(variant: Variant) -> str:
    split = variant.options["parallel"]
    name = f"{variant.ranks} ranks" if split == AUTO else text_of(split)
    return f"share of {name}" if variant.is_rehearsal else name


def text_of(degrees: dict[str, Any]) -> str:
    return " ".join(f"{name}={degrees[name]}" for name in (*_DEGREES, "stale_after") if name in degrees)
