"""The targets that compilefast holds itself to, judged from one run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from compilefast.bench.models.catalog import MODELS, TRANSFORMERS, steps_text, usual
from compilefast.bench.reading import ranks, serving, serving_tables, summary
from compilefast.bench.reading.render import Table
from compilefast.bench.reading.summary import Rows
from compilefast.bench.reading.tables import weights_of
from compilefast.bench.reading.target import Target
from compilefast.bench.results import SERVING, Row, Run, Workload
from compilefast.bench.traffic import NEW_ADAPTER_SCALE, NEW_LENGTH, NEW_LORA, NEW_SCALE, NEW_SIZE
from compilefast.bench.variants import EAGER, FUSED, FUSED_CACHED, FUSED_FP8, FUSED_PORTABLE, STOCK

PLAIN = "fused with no set-up"  # stands among a workload's rows for that row of the plain model
_FEWEST_STEPS = 8
_FIGURES = {"wall_ms": "wall clock", "step_ms": "it/s", "later_step_ms": "it/s after the first step"}

Goal = tuple[Workload, Target[Rows]]  # it holds from that workload's steps up to the model's own


def _faster(
    variant: str, peer: str, limit: float, metric: str = "wall_ms", spec: str = "{:.2f}x"
) -> Target[Rows]:
    def measure(rows: Rows) -> float | None:
        return getattr(summary.speedup(rows.get(variant), rows.get(peer), metric), "value", None)

    name = f"{variant} over {'stock' if peer == STOCK else peer}, {_FIGURES[metric]}"
    return Target(name, measure, limit, spec, at_least=True)


def _of_fused(name: str, figure: Any, limit: float, spec: str) -> Target[Rows]:
    return Target(f"fused, {name}", lambda rows: figure(rows[FUSED]) if FUSED in rows else None, limit, spec)


def _peak(limit: float) -> Target[Rows]:
    return Target(
        "fused, peak memory over eager's", partial(summary.peak_over_eagers, FUSED), limit, "{:.2f}x"
    )


def _share(split: str, limit: float) -> Target[Rows]:
    name = f"one rank's share of a step, {split}"
    return Target(name, lambda rows: ranks.share_of_step(rows.get(split), rows), limit, "{:.2f}")


def _stall(what: str, figure: Callable[[Row], float | None], limit: float) -> Target[Rows]:
    return _of_fused(f"first image after {what}, over a warm one", figure, limit, "{:+.2f} s")


def _first_image_alone(row: Row) -> float | None:
    return None if row.prepared_beside else row.first_image_s.get("cold")


def _first_image_over_stocks(rows: Rows) -> float | None:
    own, stock = (rows[name].first_image_s.get("cold") if name in rows else None for name in (FUSED, STOCK))
    return own / stock if own and stock else None


def _on(models: str, *targets: Target[Rows], **settings: Any) -> list[Goal]:
    """`models` are separated by spaces. A transformer may take few steps, to save the GPU's time."""
    goals = []
    for model in models.split():
        info = MODELS[model]
        steps = min(_FEWEST_STEPS, info.steps) if model in TRANSFORMERS else info.steps
        workload = replace(Workload(model, *info.sides, steps, 1, *usual(model)), **settings)
        goals += [(workload, target) for target in targets]
    return goals


_ERROR = _of_fused("error against fp32 over eager's own", summary.error_over_eagers, 2, "{:.2f}x")
_FALLBACKS = _of_fused(
    "fallbacks", lambda row: sum(row.fallbacks.values()) if row.samples else None, 0, "{:.0f}"
)
GENERAL = (
    _faster(FUSED, STOCK, 1.10, "step_ms"),
    _faster(FUSED, STOCK, 1.10),
    _faster("inductor", STOCK, 0.98, spec="{:.3f}x"),
    _of_fused("first image with empty caches", lambda row: row.first_image_s.get("cold"), 30, "{:.1f} s"),
    _of_fused("first image in a second process", lambda row: row.first_image_s.get("warm"), 8, "{:.1f} s"),
    _ERROR,
    _peak(1.25),
    _FALLBACKS,
)

_DECODE = _of_fused("VAE decode at 1024 px", lambda row: summary.stage_ms(row).get("vae"), 20, "{:.1f} ms")
_START = _of_fused("first image with empty caches, alone", _first_image_alone, 6, "{:.1f} s")
_UNETS = [
    *_on("sd15 sd21 controlnet", _faster(FUSED, STOCK, 1.50)),
    *_on("sdxl", _faster(FUSED, STOCK, 1.38)),
    *_on("sd15 sd21", _faster(FUSED, STOCK, 1.45), scheduler="published"),
    *_on("sd15 sdxl", _faster(FUSED, STOCK, 1.20), batch=4),
    *_on("sdxl", _faster(FUSED, STOCK, 1.20), dtype="bf16"),
    *_on("sdxl", _faster(FUSED_FP8, STOCK, 1.85), _DECODE),
    *_on("sdxl-turbo", _faster(FUSED, STOCK, 1.50), steps=1),
    *_on("sd15", _faster(FUSED_PORTABLE, STOCK, 1.38)),
    *_on("sd21", _faster(FUSED_PORTABLE, STOCK, 1.40)),
    *_on("sdxl", _faster(FUSED_PORTABLE, STOCK, 1.28)),
    *_on("sd15 sd21 controlnet sdxl", _START),
]
_SOONER = Target("fused, first image with empty caches over stock's", _first_image_over_stocks, 1, "{:.2f}x")
_TRANSFORMERS = [
    *_on("flux z-image", _faster(FUSED, STOCK, 1.10)),
    *_on("sd35-medium pixart wan qwen-image", _faster(FUSED, STOCK, 1.15)),
    *_on("flux z-image qwen-image", _faster(FUSED_FP8, STOCK, 1.55)),
    *_on(" ".join(TRANSFORMERS), _SOONER, _ERROR, _peak(1.10), _FALLBACKS),
]
# A step "within 15%" of another takes at most 1.15 times as long.
_SETUPS = [
    *_on("sd15", _faster(FUSED, EAGER, 2.5, "step_ms"), setup="hook"),
    *_on("sd15", _faster(FUSED, EAGER, 1.5, "step_ms"), setup="processor"),
    *_on("sd15", _faster("fused-trusting", PLAIN, 1 / 1.10, "step_ms", "{:.3f}x"), setup="processor"),
    *_on("sdxl", _faster(FUSED, PLAIN, 1 / 1.15, "later_step_ms", "{:.3f}x"), setup="model-offload"),
    *_on("flux", _faster(FUSED, PLAIN, 1 / 1.05, "later_step_ms", "{:.3f}x"), setup="model-offload"),
    *_on("sdxl flux", _faster(FUSED, EAGER, 1), _peak(1.10), setup="model-offload"),
    *_on("flux", _faster(FUSED, EAGER, 1), _peak(1.10), setup="group-offload"),
    *_on("flux", _faster(FUSED, EAGER, 1), _peak(1.10), setup="fp8-casting"),
    *_on("flux", _faster(FUSED, STOCK, 1.05), setup="first-block-cache"),
    *_on("sd15 sdxl", _faster(FUSED_CACHED, FUSED, 1.7)),
]
_SDXL_SHARES = {"guidance=2": 0.54, "guidance=2 patches=2": 0.30, "guidance=2 patches=4": 0.18}
_RANKS = [
    *_on("flux", _share("sequence=2", 0.56), _share("sequence=4", 0.32)),
    *_on(
        "sdxl",
        *map(_share, _SDXL_SHARES, _SDXL_SHARES.values()),
        height=2048,
        width=2048,
        steps=_FEWEST_STEPS,
    ),
]
_SCALES = NEW_SCALE, NEW_ADAPTER_SCALE
_SERVING = [
    *_on(
        "sd15 sd21 controlnet sdxl sdxl-ip-adapter sdxl-union",
        _stall("a new LoRA scale", partial(serving.worst_extra_s, NEW_SCALE), 0.1),
        _stall("a new adapter scale", partial(serving.worst_extra_s, NEW_ADAPTER_SCALE), 0.1),
        _of_fused("recordings for new scales", partial(serving.recordings, _SCALES), 0, "{:.0f}"),
        _stall("another LoRA of the same layers", serving.another_lora_s, 0.4),
        _stall("a new size", partial(serving.worst_extra_s, NEW_SIZE), 0.7),
        kind=SERVING,
        steps=1,
    ),
    *_on(
        " ".join(TRANSFORMERS),
        *(
            _stall(f"a new {change.removeprefix('new ')}", partial(serving.worst_extra_s, change), 1.5)
            for change in (NEW_SIZE, NEW_LENGTH, NEW_LORA, NEW_SCALE)
        ),
        kind=SERVING,
        steps=1,
    ),
]
SPEED = (*_UNETS, *_TRANSFORMERS, *_SETUPS, *_RANKS, *_SERVING)


def report(run: Run) -> list[Table]:
    """Each kind of row has its own targets."""
    steady = replace(run, rows=[row for row in run.rows if row.serving is None])
    for_serving = serving_tables.target_tables(run)
    general = [general_table(steady)] if steady.rows or not for_serving else []
    return [*general, *for_serving, *speed_tables(run)]


def general_table(run: Run) -> Table:
    groups = summary.by_workload(run)
    lines = [[target.name, target.goal, *map(target.cell, groups.values())] for target in GENERAL]
    header = ["figure", "target", *(summary.label_of(workload, run) for workload in groups)]
    title = f"Targets on {run.environment.hardware}, {weights_of(run.rows)}"
    return Table(title, header, lines, text_columns=2)


def speed_tables(run: Run) -> list[Table]:
    """One, or none. A figure that the run did not try to measure has no line, and one that it lost has."""
    groups, lines = summary.by_workload(run), []
    for meant, target in SPEED:
        for workload, rows in groups.items():
            if not _is_like(workload, meant):
                continue
            plain = groups.get(replace(workload, setup=None), {})
            rows = rows | ({PLAIN: plain[FUSED]} if FUSED in plain else {})
            if target.measure(rows) is not None or any(row.failed for row in rows.values()):
                steps = (
                    ""
                    if workload.steps == MODELS[workload.model].steps
                    else f", {steps_text(workload.model, workload.steps)}"
                )
                lines.append([workload.label + steps, target.name, target.goal, target.cell(rows)])
    title = f"Speed targets on {run.environment.hardware}, {weights_of(run.rows)}"
    return [Table(title, ["workload", "figure", "target", "reached"], lines, text_columns=3)] if lines else []


def _is_like(workload: Workload, meant: Workload) -> bool:
    """Trained weights do the same arithmetic."""
    same: dict[str, Any] = {
        name: getattr(meant, name) for name in ("steps", "weights", "checkpoint", "second_checkpoint")
    }
    return replace(workload, **same) == meant and meant.steps <= workload.steps <= MODELS[meant.model].steps
