"""The targets that compilefast holds itself to, judged from one run."""

from dataclasses import replace
from functools import partial
from typing import Any

from compilefast.bench.models.catalog import MODELS
from compilefast.bench.reading import serving_tables, summary
from compilefast.bench.reading.render import Table
from compilefast.bench.reading.summary import Rows
from compilefast.bench.reading.tables import weights_of
from compilefast.bench.reading.target import Target
from compilefast.bench.results import Run, Workload
from compilefast.bench.variants import FUSED, FUSED_FP8, STOCK


def _over_stock(variant: str, limit: float, metric: str = "wall_ms", spec: str = "{:.2f}x") -> Target[Rows]:
    def measure(rows: Rows) -> float | None:
        return getattr(summary.speedup(rows.get(variant), rows.get(STOCK), metric), "value", None)

    name = f"{variant} over stock, {'wall clock' if metric == 'wall_ms' else 'it/s'}"
    return Target(name, measure, limit, spec, at_least=True)


def _of_fused(name: str, figure: Any, limit: float, spec: str) -> Target[Rows]:
    return Target(f"fused, {name}", lambda rows: figure(rows[FUSED]) if FUSED in rows else None, limit, spec)


def _usual(model: str, **settings: Any) -> Workload:
    return Workload(model, *MODELS[model].sides, MODELS[model].steps, **settings)


GENERAL = (
    _over_stock(FUSED, 1.10, "step_ms"),
    _over_stock(FUSED, 1.10),
    _over_stock("inductor", 0.98, spec="{:.3f}x"),
    _of_fused("first image with empty caches", lambda row: row.first_image_s.get("cold"), 30, "{:.1f} s"),
    _of_fused("first image in a second process", lambda row: row.first_image_s.get("warm"), 8, "{:.1f} s"),
    _of_fused("error against fp32 over eager's own", summary.error_over_eagers, 2, "{:.2f}x"),
    Target("fused, peak memory over eager's", partial(summary.peak_over_eagers, FUSED), 1.25, "{:.2f}x"),
    _of_fused("fallbacks", lambda row: sum(row.fallbacks.values()) if row.samples else None, 0, "{:.0f}"),
)
_DECODE = _of_fused("VAE decode at 1024 px", lambda row: summary.stage_ms(row).get("vae"), 20, "{:.1f} ms")
# Each holds for one workload only.
SPEED = (
    *((_usual(model), _over_stock(FUSED, 1.30)) for model in ("sd15", "sd21", "controlnet", "sdxl")),
    *((_usual(model, scheduler="published"), _over_stock(FUSED, 1.45)) for model in ("sd15", "sd21")),
    *((_usual(model, batch=4), _over_stock(FUSED, 1.20)) for model in ("sd15", "sdxl")),
    (_usual("sdxl", dtype="bf16"), _over_stock(FUSED, 1.20)),
    (_usual("sdxl"), _over_stock(FUSED_FP8, 1.55)),
    (_usual("sdxl"), _DECODE),
)


def report(run: Run) -> list[Table]:
    """Each kind of row has its own targets."""
    steady = replace(run, rows=[row for row in run.rows if row.serving is None])
    for_serving = serving_tables.target_tables(run)
    if for_serving and not steady.rows:
        return for_serving
    return [general_table(steady), *speed_tables(steady), *for_serving]


def general_table(run: Run) -> Table:
    groups = summary.by_workload(run)
    lines = [[target.name, target.goal, *map(target.cell, groups.values())] for target in GENERAL]
    header = ["figure", "target", *(summary.label_of(workload, run) for workload in groups)]
    title = f"Targets on {run.environment.hardware}, {weights_of(run.rows)}"
    return Table(title, header, lines, text_columns=2)


def speed_tables(run: Run) -> list[Table]:
    """One, or none if the run has no workload with a target. Trained weights do the same arithmetic."""
    lines = [
        [workload.label, target.name, target.goal, target.cell(rows)]
        for meant, target in SPEED
        for workload, rows in summary.by_workload(run).items()
        if replace(workload, weights=meant.weights, checkpoint=None, second_checkpoint=None) == meant
    ]
    title = f"Speed targets on {run.environment.hardware}, {weights_of(run.rows)}"
    return [Table(title, ["workload", "figure", "target", "reached"], lines, text_columns=3)] if lines else []
