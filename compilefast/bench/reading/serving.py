"""The figures of a serving row."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

from compilefast.bench.models.catalog import MODELS, TRANSFORMERS
from compilefast.bench.reading import summary
from compilefast.bench.reading.ratios import Ratio
from compilefast.bench.reading.target import Target
from compilefast.bench.results import OK, Row, Run, Serving, Timed
from compilefast.bench.traffic import (
    FIRST_IMAGE,
    LORA_RANK,
    NEW_ADAPTER_SCALE,
    NEW_LENGTH,
    NEW_LORA,
    NEW_SCALE,
    NEW_SIZE,
    SEEN,
)


def rows_of(run: Run) -> list[tuple[Row, Serving]]:
    return [(row, row.serving) for row in run.rows if row.serving is not None]


def extra_s(timed: Timed, among: list[Timed]) -> float | None:
    """What a change cost over the fastest time of the same request, once it had been seen."""
    warm = [other.wall_ms for other in among if other.request == replace(timed.request, change=SEEN)]
    if not warm or timed.request.change in (SEEN, FIRST_IMAGE):
        return None
    return (timed.wall_ms - min(warm)) / 1000


def with_lora(row: Row | None) -> Row | None:
    """The row as if its images with a LoRA were its samples, for all that reads those."""
    if row is None or row.serving is None or not row.serving.lora_samples:
        return None
    return Row(row.workload, row.variant, row.status, row.cause, samples=row.serving.lora_samples)


def lora_speed(row: Row) -> Ratio | None:
    """It/s with a LoRA, over it/s with none."""
    return summary.speedup(with_lora(row), row, "step_ms")


def worst_extra_s(change: str, row: Row, with_changes: bool = True) -> float | None:
    """None unless the row is ok: a wrong image is no faster for coming early."""
    if row.serving is None or row.status != OK:
        return None
    parts = [row.serving.stream, row.serving.changes if with_changes else []]
    extras = [extra_s(timed, part) for part in parts for timed in part if timed.request.change == change]
    return max((extra for extra in extras if extra is not None), default=None)


def _changes_of(row: Row) -> list[Timed]:
    return row.serving.changes if row.serving and row.status == OK else []


def another_lora_s(row: Row) -> float | None:
    """The worst switch from one LoRA to another. The first LoRA is left out, as it adds layers."""
    changes = _changes_of(row)
    switches = [new for old, new in pairwise(changes) if old.request.lora and new.request.change == NEW_LORA]
    return max((extra for new in switches if (extra := extra_s(new, changes)) is not None), default=None)


def recordings(kinds: tuple[str, ...], row: Row) -> float | None:
    """All that these kinds of change caused."""
    changes = _changes_of(row)
    counts = [
        each.recordings for each in changes if each.request.change in kinds and each.recordings is not None
    ]
    return sum(counts) if counts else None


def differing(row: Row) -> float | None:
    return sum(bool(check.fault) for check in row.serving.soak) if row.serving and row.serving.soak else None


def _memory_growth(row: Row) -> float | None:
    """The most that was reserved in the second half, over what was reserved when it began."""
    reserved = [check.reserved_bytes for check in row.serving.soak] if row.serving else []
    half = len(reserved) // 2
    return max(reserved[half:]) / reserved[half - 1] - 1 if half and reserved[half - 1] else None


def _fallbacks(row: Row) -> float | None:
    return sum(row.serving.soak_fallbacks.values()) if row.serving and row.serving.soak else None


def targets_of(row: Row) -> dict[str, Target[Row]]:
    """By the name of each figure's column in a frame."""
    is_transformer = row.workload.model in TRANSFORMERS
    limit = 1.5 if is_transformer else 2
    has_adapter = row.workload.model in MODELS and MODELS[row.workload.model].has_adapter
    is_made = {NEW_LENGTH: is_transformer, NEW_ADAPTER_SCALE: has_adapter}
    stalls = {
        column: Target(
            f"first image {after}, over a warm one", partial(worst_extra_s, change), limit, "{:+.2f} s"
        )
        for column, (after, change) in _STALLS.items()
        if is_made.get(change, True)
    }
    has_no_test = row.takes_changes and not row.endurance_requests
    return stalls | _LORA_TARGETS | ({} if has_no_test else _ENDURANCE_TARGETS)


_STALLS = {
    "new_size_s": ("at an unseen size", NEW_SIZE),
    "new_length_s": ("at an unseen prompt length", NEW_LENGTH),
    "new_lora_s": ("after switching LoRA", NEW_LORA),
    "new_scale_s": ("after changing a scale", NEW_SCALE),
    "new_adapter_scale_s": ("after changing an adapter's scale", NEW_ADAPTER_SCALE),
}
_LORA_TARGETS: dict[str, Target[Row]] = {
    "lora_speed_ratio": Target(
        f"it/s with an unfused rank-{LORA_RANK} LoRA, over none",
        lambda row: getattr(lora_speed(row), "value", None),
        0.97,
        "{:.3f}x",
        at_least=True,
    ),
}
_ENDURANCE_TARGETS: dict[str, Target[Row]] = {
    "soak_differing": Target("endurance test, requests that differ from eager", differing, 0, "{:.0f}"),
    "soak_memory_growth": Target(
        "endurance test, memory growth in its second half", _memory_growth, 0.05, "{:+.1%}"
    ),
    "soak_fallbacks": Target("endurance test, fallbacks", _fallbacks, 0, "{:.0f}"),
}
