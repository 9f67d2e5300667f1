"""The figures that a row's samples give, alone and beside the other rows of its workload."""

import math
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from compilefast.bench.catalog import steps_text
from compilefast.bench.reading.ratios import Ratio, ratio_of
from compilefast.bench.results import OK, Row, Run, Workload
from compilefast.bench.variants import EAGER

STAGES = {"text": "text encoders", "denoise": "denoising", "vae": "VAE", "other": "the rest"}

Rows = dict[str, Row]  # one workload's, by variant


@dataclass(frozen=True)
class Speed:
    it_per_s: float
    wall_ms: float
    stage_ms: dict[str, float]
    tflop_per_s: float | None


def by_workload(run: Run) -> dict[Workload, Rows]:
    groups: dict[Workload, Rows] = {}
    for row in run.rows:
        groups.setdefault(row.workload, {})[row.variant] = row
    return groups


def label_of(workload: Workload, run: Run) -> str:
    """The model's name, with its settings if the run has that model more than once."""
    is_only = all(row.workload == workload for row in run.rows if row.workload.model == workload.model)
    return workload.model if is_only else f"{workload.model} ({workload.describe()})"


def with_size(label: str, model: str, height: int, width: int, steps: int) -> str:
    """A label that has the workload's settings has its size and steps already."""
    return f"{model}, {height}x{width}, {steps_text(model, steps)}" if label == model else label


def speed_of(row: Row) -> Speed | None:
    """None unless the row is ok: a wrong or disturbed result has no speed."""
    if row.status != OK:
        return None
    samples = row.samples
    wall_ms = geometric_mean(sample.wall_ms for sample in samples)
    stage_ms = {
        "text": fmean(sample.text_ms for sample in samples),
        "denoise": fmean(sample.denoise_ms for sample in samples),
        "vae": fmean(sample.vae_ms for sample in samples),
    }
    stage_ms["other"] = fmean(sample.wall_ms for sample in samples) - sum(stage_ms.values())
    return Speed(
        it_per_s=1000 / geometric_mean(sample.step_ms for sample in samples),
        wall_ms=wall_ms,
        stage_ms=stage_ms,
        tflop_per_s=row.denoise_flops / stage_ms["denoise"] / 1e9 if row.denoise_flops else None,
    )


def speedup(row: Row | None, baseline: Row | None, metric: str = "wall_ms") -> Ratio | None:
    """How many times faster `row` is, by a sample's `wall_ms` or `step_ms`."""
    if row is None or baseline is None or row.status != OK or baseline.status != OK:
        return None
    if row is baseline:
        return Ratio(1.0, 1.0, 1.0)
    times, baseline_times = ([getattr(sample, metric) for sample in side.samples] for side in (row, baseline))
    return ratio_of(baseline_times, times)


def first_image_s(row: Row) -> float | None:
    """With empty caches, where that was measured."""
    return row.first_image_s.get("cold", row.first_image_s.get("shared"))


def images_to_pay_off(row: Row, rows: Rows) -> float | None:
    """The count of images from which the total time, start-up included, is no more than eager's."""
    eager = rows.get(EAGER)
    if eager is None or eager is row:
        return None
    speed, eager_speed = speed_of(row), speed_of(eager)
    first, eager_first = first_image_s(row), first_image_s(eager)
    if speed is None or eager_speed is None or first is None or eager_first is None:
        return None
    saved_s = (eager_speed.wall_ms - speed.wall_ms) / 1000
    if saved_s <= 0:
        return math.inf
    return row.workload.batch * (1 + max(0, math.ceil((first - eager_first) / saved_s)))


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


def peak_gib(row: Row) -> float | None:
    return None if row.peak_memory_bytes is None else row.peak_memory_bytes / 2**30
