"""A run as pandas DataFrames, and as CSV."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import pandas as pd

from compilefast.bench.reading import serving, summary
from compilefast.bench.results import Request, Row, Run, Sample
from compilefast.bench.variants import EAGER, STOCK

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def summary_frame(run: Run) -> pd.DataFrame:
    records = [
        _identity(row, run)
        | _figures(row, rows)
        | {"cause": row.cause, "weights_note": row.weights_note, "lossy": row.changes_the_image}
        | {"ranks": row.ranks}
        for rows in summary.by_workload(run).values()
        for row in rows.values()
    ]
    return pd.DataFrame(records, columns=None if records else ["model", "variant"])


def sample_frame(run: Run) -> pd.DataFrame:
    records = [
        _identity(row, run) | {"round": index + 1} | asdict(sample)
        for row in run.rows
        for index, sample in enumerate(row.samples)
    ]
    bare = ["model", "variant", *(field.name for field in fields(Sample))]
    return pd.DataFrame(records, columns=None if records else bare)


def request_frame(run: Run) -> pd.DataFrame:
    """`height` and `width` are the request's."""
    records = [
        _identity(row, run)
        | {"part": name, "request": index + 1}
        | asdict(timed.request)
        | {"wall_ms": timed.wall_ms, "setup_ms": timed.setup_ms, "while_preparing": timed.while_preparing}
        | {"recordings": timed.recordings}
        for row, measured in serving.rows_of(run)
        for name, part in (("stream", measured.stream), ("changes", measured.changes))
        for index, timed in enumerate(part)
    ]
    bare = ["model", "variant", "part", "request", *(field.name for field in fields(Request)), "wall_ms"]
    return pd.DataFrame(records, columns=None if records else bare)


def as_csv(runs: dict[Path, Run]) -> str:
    """With several runs, each line says which it is from."""

    def as_text(cell: Any) -> Any:  # so that a spreadsheet does not run it as a formula
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

    frames = [summary_frame(run) for run in runs.values()]
    for frame, (path, run) in zip(frames, runs.items(), strict=True) if len(runs) > 1 else ():
        origin = path.name, run.started, run.environment.commit, run.environment.hardware
        frame[["file", "started", "commit", "hardware"]] = origin
    return pd.concat(frames).map(as_text).to_csv(index=False, lineterminator="\n")


def _identity(row: Row, run: Run) -> dict[str, Any]:
    names = {"model": row.workload.model, "variant": row.variant, "status": row.status}
    return names | {"workload": summary.label_of(row.workload, run)} | asdict(row.workload)


def _figures(row: Row, rows: summary.Rows) -> dict[str, float]:
    stages = summary.stage_ms(row)
    figures = {
        "it_per_s": summary.it_per_s(row),
        "wall_ms": summary.wall_ms(row),
        **{f"{stage}_ms": stages.get(stage) for stage in summary.STAGES},
        "tflop_per_s": summary.tflop_per_s(row),
        "first_image_s": summary.first_image_s(row),
        "first_image_warm_s": row.first_image_s.get("warm"),
        "images_to_pay_off": summary.images_to_pay_off(row, rows),
        "peak_memory_gib": summary.peak_gib(row),
        "error_against_fp32": summary.worst_error(row, "against_fp32"),
        "error_against_eager": summary.worst_error(row, "against_eager"),
        "error_over_eagers": summary.error_over_eagers(row),
        "psnr_db": row.psnr_db,
        "fallbacks": sum(row.fallbacks.values()),
    }
    for baseline, name in ((EAGER, "eager"), (STOCK, "stock")):
        for metric, prefix in (("wall_ms", "speedup"), ("step_ms", "step_speedup")):
            ratio = summary.speedup(row, rows.get(baseline), metric)
            for suffix, part in (("", "value"), ("_low", "low"), ("_high", "high")):
                figures[f"{prefix}_over_{name}{suffix}"] = getattr(ratio, part, None)
    if row.serving is not None:
        figures |= {name: target.measure(row) for name, target in serving.targets_of(row).items()}
    return {name: float("nan") if value is None else value for name, value in figures.items()}
