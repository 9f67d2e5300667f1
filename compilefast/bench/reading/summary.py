"""The figures that a row's samples give, alone and beside the other rows of its workload."""

import math
from statistics import fmean, geometric_mean, median
from typing import Any

from compilefast.bench.models.catalog import steps_text
from compilefast.bench.reading.ratios import Ratio, outliers, ratio_of
from compilefast.bench.results import AT_COMMIT, OK, Row, Run, Workload
from compilefast.bench.variants import EAGER

STAGES = {"text": "text encoders", "denoise": "denoising", "vae": "VAE", "other": "the rest"}

Rows = dict[str, Row]  # one workload's, by variant


def by_workload(run: Run) -> dict[Workload, Rows]:
    groups: dict[Workload, Rows] = {}
    for row in run.rows:
        groups.setdefault(row.workload, {})[row.variant] = row
    return groups


def variants_of(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(row.variant for row in rows))


def label_of(workload: Workload, run: Run) -> str:
    """The model's name, with its settings if the run has that model more than once."""
    is_only = all(row.workload == workload for row in run.rows if row.workload.model == workload.model)
    return workload.model if is_only else f"{workload.model} ({workload.describe()})"


def with_size(label: str, workload: Any) -> str:
    """For a workload, or a frame's line. A label that has its settings has its size and steps already."""
    size = f"{workload.height}x{workload.width}, {steps_text(workload.model, workload.steps)}"
    return f"{label}, {size}" if label == workload.model else label


def commit_of(row: Row, run: Run) -> str:
    later = [note.removeprefix(AT_COMMIT) for note in row.notes if note.startswith(AT_COMMIT)]
    return [run.environment.commit or "unknown", *later][-1][:7]


def outcome(row: Row) -> str:
    return f"{row.status}: {row.cause}" if row.cause else row.status


def wall_times(row: Row | None) -> list[float]:
    """None at all unless the row is ok: a wrong or disturbed result has no speed."""
    return [sample.wall_ms for sample in row.samples] if row and row.status == OK else []


def wall_ms(row: Row) -> float | None:
    return geometric_mean(times) if (times := wall_times(row)) else None


def median_ms(row: Row | None) -> float | None:
    return median(times) if (times := wall_times(row)) else None


def it_per_s(row: Row) -> float | None:
    return 1000 / geometric_mean(sample.step_ms for sample in row.samples) if row.status == OK else None


def stage_ms(row: Row) -> dict[str, float]:
    """By the keys of `STAGES`; empty unless the row is ok."""
    if row.status != OK:
        return {}
    stages = (stage for stage in STAGES if stage != "other")
    timed = {stage: fmean(getattr(sample, f"{stage}_ms") for sample in row.samples) for stage in stages}
    return timed | {"other": fmean(wall_times(row)) - sum(timed.values())}


def tflop_per_s(row: Row) -> float | None:
    denoise_ms = stage_ms(row).get("denoise")
    return row.denoise_flops / denoise_ms / 1e9 if row.denoise_flops and denoise_ms else None


def outlier_remarks(row: Row) -> list[str]:
    times = wall_times(row)
    return [
        f"round {index + 1} is an outlier, at {times[index]:.1f} ms where the median is {median(times):.1f}; "
        "was the machine busy?"
        for index in (outliers(times) if times else ())
    ]


def speedup(row: Row | None, baseline: Row | None, metric: str = "wall_ms") -> Ratio | None:
    """How many times faster `row` is, by one of a sample's times."""
    if row is None or baseline is None or row.status != OK or baseline.status != OK:
        return None
    if row is baseline:
        return Ratio(1.0, 1.0, 1.0)
    times, baseline_times = ([getattr(sample, metric) for sample in side.samples] for side in (row, baseline))
    return ratio_of(baseline_times, times)


def first_image_s(row: Row | None) -> float | None:
    """With empty caches, where that was measured."""
    return row.first_image_s.get("cold", row.first_image_s.get("shared")) if row else None


def images_to_pay_off(row: Row, rows: Rows) -> float | None:
    """The count of images from which the total time, start-up included, is no more than eager's."""
    eager = rows.get(EAGER, row)
    each_ms, eager_ms = wall_ms(row), wall_ms(eager)
    first, eager_first = first_image_s(row), first_image_s(eager)
    if eager is row or each_ms is None or eager_ms is None or first is None or eager_first is None:
        return None
    saved_s = (eager_ms - each_ms) / 1000
    if saved_s <= 0:
        return math.inf
    return row.workload.batch * (1.0 + max(0, math.ceil((first - eager_first) / saved_s)))


def worst_error(row: Row, kind: str) -> float | None:
    """The largest over the components, of one field of `Errors`."""
    errors = [getattr(errors, kind) for errors in row.accuracy.values()]
    return None if None in errors else max(errors, default=None)


def error_over_eagers(row: Row) -> float | None:
    """The largest, over the components, of the error against fp32 as a multiple of eager's own."""
    ratios = [
        errors.against_fp32 / errors.eager_against_fp32
        for errors in row.accuracy.values()
        if errors.against_fp32 is not None and errors.eager_against_fp32
    ]
    return max(ratios, default=None) if worst_error(row, "against_fp32") is not None else None


def peak_gib(row: Row | None) -> float | None:
    return None if row is None or row.peak_memory_bytes is None else row.peak_memory_bytes / 2**30


def peak_over_eagers(variant: str, rows: Rows) -> float | None:
    own, eager = peak_gib(rows.get(variant)), peak_gib(rows.get(EAGER))
    return own / eager if own and eager else None
