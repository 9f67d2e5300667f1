"""The bars that compilefast holds itself to, judged from one run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from compilefast.bench.catalog import MODELS
from compilefast.bench.reading import serving, summary
from compilefast.bench.reading.render import Table
from compilefast.bench.reading.summary import Rows
from compilefast.bench.reading.tables import weights_of
from compilefast.bench.results import OK, Row, Run, Workload
from compilefast.bench.traffic import LORA_RANK
from compilefast.bench.variants import EAGER, FUSED, FUSED_FP8, STOCK

Measure = Callable[[Rows], float | None]
Source = TypeVar("Source")


@dataclass(frozen=True)
class Bar(Generic[Source]):
    name: str
    measure: Callable[[Source], float | None]
    limit: float
    spec: str  # for str.format
    at_least: bool = False

    @property
    def goal(self) -> str:
        return f"{'at least' if self.at_least else 'at most'} {self.spec.format(self.limit)}"

    def is_met(self, source: Source) -> bool | None:
        """None where it was not measured."""
        value = self.measure(source)
        if value is None:
            return None
        return value >= self.limit if self.at_least else value <= self.limit

    def cell(self, source: Source) -> str:
        met = self.is_met(source)
        if met is None:
            return "not measured"
        return self.spec.format(self.measure(source)) + ("" if met else " (missed)")


def _over_stock(variant: str, metric: str) -> Measure:
    return lambda rows: getattr(summary.speedup(rows.get(variant), rows.get(STOCK), metric), "value", None)


def _first_image(state: str) -> Measure:
    return lambda rows: rows[FUSED].first_image_s.get(state) if FUSED in rows else None


def _error(rows: Rows) -> float | None:
    return summary.error_over_eagers(rows[FUSED]) if FUSED in rows else None


def _memory(rows: Rows) -> float | None:
    fused, eager = (rows[name].peak_memory_bytes if name in rows else None for name in (FUSED, EAGER))
    return fused / eager if fused and eager else None


def _fallbacks(rows: Rows) -> float | None:
    return sum(rows[FUSED].fallbacks.values()) if FUSED in rows and rows[FUSED].samples else None


def _decode_ms(rows: Rows) -> float | None:
    speed = summary.speed_of(rows[FUSED]) if FUSED in rows else None
    return speed.stage_ms["vae"] if speed else None


def _speed_target(variant: str, limit: float) -> Bar[Rows]:
    return Bar(f"{variant} over stock, wall clock", _over_stock(variant, "wall_ms"), limit, "{:.2f}x", True)


def _usual(model: str, **settings: Any) -> Workload:
    return Workload(model, MODELS[model].size, MODELS[model].size, MODELS[model].steps, **settings)


BARS = (
    Bar("fused over stock, it/s", _over_stock(FUSED, "step_ms"), 1.10, "{:.2f}x", at_least=True),
    Bar("fused over stock, wall clock", _over_stock(FUSED, "wall_ms"), 1.10, "{:.2f}x", at_least=True),
    Bar(
        "inductor over stock, wall clock", _over_stock("inductor", "wall_ms"), 0.98, "{:.3f}x", at_least=True
    ),
    Bar("fused, first image with empty caches", _first_image("cold"), 30, "{:.1f} s"),
    Bar("fused, first image in a second process", _first_image("warm"), 8, "{:.1f} s"),
    Bar("fused, error against fp32 over eager's own", _error, 2, "{:.2f}x"),
    Bar("fused, peak memory over eager's", _memory, 1.25, "{:.2f}x"),
    Bar("fused, fallbacks", _fallbacks, 0, "{:.0f}"),
)


# Each holds for one workload only.
TARGETS: tuple[tuple[Workload, Bar[Rows]], ...] = (
    *((_usual(model), _speed_target(FUSED, 1.30)) for model in ("sd15", "sd21", "controlnet", "sdxl")),
    *((_usual(model, scheduler="published"), _speed_target(FUSED, 1.45)) for model in ("sd15", "sd21")),
    *((_usual(model, batch=4), _speed_target(FUSED, 1.20)) for model in ("sd15", "sdxl")),
    (_usual("sdxl", dtype="bf16"), _speed_target(FUSED, 1.20)),
    (_usual("sdxl"), _speed_target(FUSED_FP8, 1.55)),
    (_usual("sdxl"), Bar("fused, VAE decode at 1024 px", _decode_ms, 20, "{:.1f} ms")),
)

SERVING_BARS: tuple[Bar[Row], ...] = (
    Bar("first image at an unseen size, over a warm one", serving.new_size_s, 2, "{:+.2f} s"),
    Bar("first image after switching LoRA, over a warm one", serving.new_lora_s, 2, "{:+.2f} s"),
    Bar("first image after changing a scale, over a warm one", serving.new_scale_s, 2, "{:+.2f} s"),
    Bar(
        f"it/s with an unfused rank-{LORA_RANK} LoRA, over none",
        serving.lora_speed_ratio,
        0.97,
        "{:.3f}x",
        at_least=True,
    ),
    Bar("soak, requests that differ from eager", serving.soak_differing, 0, "{:.0f}"),
    Bar("soak, growth of reserved memory in the second half", serving.soak_memory_growth, 0.05, "{:+.1%}"),
    Bar("soak, fallbacks", serving.soak_fallbacks, 0, "{:.0f}"),
)


def bar_tables(run: Run) -> list[Table]:
    """Each kind of row has its own bars."""
    steady = replace(run, rows=[row for row in run.rows if row.serving is None])
    for_serving = serving_bar_tables(run)
    if for_serving and not steady.rows:
        return for_serving
    return [bar_table(steady), *target_tables(steady), *for_serving]


def target_tables(run: Run) -> list[Table]:
    """One, or none if the run has no workload with a target. Trained weights do the same arithmetic."""
    lines = [
        [workload.label, bar.name, bar.goal, bar.cell(rows)]
        for target, bar in TARGETS
        for workload, rows in summary.by_workload(run).items()
        if replace(workload, weights=target.weights, checkpoint=None, second_checkpoint=None) == target
    ]
    title = f"Speed targets on {run.environment.hardware}, {weights_of(run.rows)}"
    return [Table(title, ["workload", "figure", "target", "reached"], lines, text_columns=3)] if lines else []


def serving_bar_tables(run: Run) -> list[Table]:
    """One, or none if no row was to have LoRAs and a soak."""
    columns, notes = {}, []
    for row, measured in serving.rows_of(run):
        if not row.soak_requests:
            continue
        label = f"{summary.label_of(row.workload, run)}, {row.variant}"
        columns[label] = row
        if requests := [check.request for check in measured.soak]:
            sizes, loras = {(each.height, each.width) for each in requests}, {each.lora for each in requests}
            notes.append(
                f"{label}: a soak of {len(requests)} requests over {len(sizes)} sizes and {len(loras)} LoRAs."
            )
        if row.status != OK:
            notes.append(f"{label}: {row.status}" + (f": {row.cause}" if row.cause else ""))
    lines = [[bar.name, bar.goal, *map(bar.cell, columns.values())] for bar in SERVING_BARS]
    title = f"Serving bars on {run.environment.hardware}, {weights_of([*columns.values()])}"
    return [Table(title, ["figure", "bar", *columns], lines, notes, text_columns=2)] if columns else []


def bar_table(run: Run) -> Table:
    groups = summary.by_workload(run)
    lines = [[bar.name, bar.goal] + [bar.cell(rows) for rows in groups.values()] for bar in BARS]
    header = ["figure", "bar", *(summary.label_of(workload, run) for workload in groups)]
    return Table(f"Bars on {run.environment.hardware}, {weights_of(run.rows)}", header, lines, text_columns=2)
