"""The figures of a serving row."""

from dataclasses import replace

from compilefast.bench.reading import summary
from compilefast.bench.reading.ratios import Ratio
from compilefast.bench.results import OK, Row, Run, Serving, Timed
from compilefast.bench.traffic import FIRST_IMAGE, NEW_LORA, NEW_SCALE, NEW_SIZE, SEEN


def rows_of(run: Run) -> list[tuple[Row, Serving]]:
    return [(row, row.serving) for row in run.rows if row.serving is not None]


def warm_ms(timed: Timed, among: list[Timed]) -> float | None:
    """The fastest time of the same request, once it had been seen."""
    again = replace(timed.request, change=SEEN)
    return min((other.wall_ms for other in among if other.request == again), default=None)


def extra_s(timed: Timed, among: list[Timed]) -> float | None:
    """What a change cost over a warm image."""
    warm = warm_ms(timed, among)
    if warm is None or timed.request.change in (SEEN, FIRST_IMAGE):
        return None
    return (timed.wall_ms - warm) / 1000


def with_lora(row: Row | None) -> Row | None:
    """The row as if its images with a LoRA were its samples, for all that reads those."""
    if row is None or row.serving is None or not row.serving.lora_samples:
        return None
    return replace(row, variant=f"{row.variant} with a LoRA", samples=row.serving.lora_samples, serving=None)


def lora_speed(row: Row) -> Ratio | None:
    """It/s with a LoRA, over it/s with none."""
    return summary.speedup(with_lora(row), row, "step_ms")


def new_size_s(row: Row) -> float | None:
    return _worst_extra_s(row, NEW_SIZE)


def new_lora_s(row: Row) -> float | None:
    return _worst_extra_s(row, NEW_LORA)


def new_scale_s(row: Row) -> float | None:
    return _worst_extra_s(row, NEW_SCALE)


def lora_speed_ratio(row: Row) -> float | None:
    return getattr(lora_speed(row), "value", None)


def soak_differing(row: Row) -> float | None:
    return sum(bool(check.fault) for check in row.serving.soak) if row.serving and row.serving.soak else None


def soak_memory_growth(row: Row) -> float | None:
    """The most that was reserved in the second half, over what was reserved when it began."""
    reserved = [check.reserved_bytes for check in row.serving.soak] if row.serving else []
    half = len(reserved) // 2
    return max(reserved[half:]) / reserved[half - 1] - 1 if half and reserved[half - 1] else None


def soak_fallbacks(row: Row) -> float | None:
    return sum(row.serving.soak_fallbacks.values()) if row.serving and row.serving.soak else None


FIGURES = (
    new_size_s,
    new_lora_s,
    new_scale_s,
    lora_speed_ratio,
    soak_differing,
    soak_memory_growth,
    soak_fallbacks,
)


def _worst_extra_s(row: Row, change: str) -> float | None:
    """None unless the row is ok: a wrong image is no faster for coming early."""
    if row.serving is None or row.status != OK:
        return None
    extras = [
        extra_s(timed, part)
        for part in (row.serving.stream, row.serving.changes)
        for timed in part
        if timed.request.change == change
    ]
    return max((extra for extra in extras if extra is not None), default=None)
