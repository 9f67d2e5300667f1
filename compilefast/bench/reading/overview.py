"""The tables that give a whole run, or a series of runs, at a glance."""

from pathlib import Path

from compilefast.bench.models.catalog import TRANSFORMERS
from compilefast.bench.reading import summary, tables
from compilefast.bench.reading.ratios import ratio_of_medians
from compilefast.bench.reading.render import Table, number
from compilefast.bench.results import OK, PASSED, Row, Run, Workload
from compilefast.bench.variants import EAGER, FUSED, FUSED_PORTABLE, STOCK


def headline_table(run: Run) -> Table:
    """Fused, or a split of it, beside stock.

    A run that lacks them has its last variant beside eager, or beside its first.
    """
    groups, names = summary.by_workload(run), summary.variants_of(run.rows)
    split = [row.variant for row in reversed(run.rows) if row.ranks > 1]
    preferred = [*split, FUSED, *(name for name in reversed(names) if name not in (EAGER, STOCK)), STOCK]
    variant = next((name for name in preferred if name in names), EAGER)
    peer = next((name for name in (STOCK, EAGER, *names) if name in names and name != variant), EAGER)
    plain = EAGER if EAGER in names else peer
    lines = []
    for each, rows in groups.items():
        label = summary.with_size(summary.label_of(each, run), each)
        speeds = (tables.speed_cell(rows.get(name)) for name in names)
        speedup = summary.speedup(rows.get(variant), rows.get(peer))
        starts = (number(summary.first_image_s(rows.get(name)), ".0f", " s") for name in (peer, variant))
        peaks = (number(summary.peak_gib(rows.get(name)), ".1f") for name in (plain, variant))
        lines.append([label, *speeds, str(speedup or "-"), " / ".join(starts), " / ".join(peaks)])
    peer, plain = ("stock" if name == STOCK else name for name in (peer, plain))
    header = ["model", *names, f"{variant} over {peer}, whole image (95%)"]
    header += [f"first image, {peer} / {variant}", f"peak GiB, {plain} / {variant}"]
    settings = dict.fromkeys(f"{each.dtype}, batch {each.batch}, {each.scheduler}" for each in groups)
    conditions = f"{'; '.join(settings)}, {tables.weights_of(run.rows)}, {run.rounds} rounds"
    notes = [
        f"{row.workload.model}, {row.variant}: {summary.outcome(row) if row.status in PASSED else row.status}"
        for row in run.rows
        if row.status != OK
    ]
    notes += tables.apart_notes(run) + tables.lossy_notes(run.rows)
    notes += dict.fromkeys(
        f"{row.workload.label}: its VAE decodes in fp32, as the checkpoint asks."
        for row in run.rows
        if row.vae_dtype == "fp32" != row.workload.dtype
    )
    if FUSED_PORTABLE in names:
        notes.append(f"{FUSED_PORTABLE} has the kernels of other GPUs, but was timed on this hardware alone.")
    if embedded := dict.fromkeys(each.model for each in groups if each.model in TRANSFORMERS):
        notes.append(f"{', '.join(embedded)}: prompt embeddings are given, so no text encoder runs.")
    return Table(f"Denoising it/s on {run.environment.hardware}: {conditions}", header, lines, notes)


def history_tables(runs: dict[Path, Run]) -> list[Table]:
    """Oldest first. A change is from the latest earlier measurement on the same hardware."""
    files, lines = [], dict[tuple[Workload, str], list[list[str]]]()
    latest: dict[object, Row] = {}
    for path, run in sorted(runs.items(), key=lambda item: item[1].started):
        commit, hardware = (run.environment.commit or "unknown")[:12], run.environment.hardware
        files.append([path.name, run.started, commit, hardware, run.command])
        for row in run.rows:
            change = "-"
            if row.status == OK:
                if before := latest.get((row.key, hardware)):
                    ratio = ratio_of_medians(summary.wall_times(row), summary.wall_times(before))
                    change = f"{ratio.value - 1:+.1%}"
                latest[row.key, hardware] = row
            figures = [
                tables.speed_cell(row),
                number(summary.median_ms(row), ".1f"),
                change,
                number(summary.first_image_s(row), ".1f"),
                number(summary.peak_gib(row), ".2f"),
                number(summary.worst_error(row, "against_fp32"), ".1e"),
            ]
            words = [row.variant, path.name, summary.commit_of(row, run), row.status]
            lines.setdefault(row.key, []).append(words + figures)
    header = ["variant", "file", "commit", "status", "it/s", "median ms", "change in time", "first image s"]
    history = [Table("The runs", ["file", "started", "commit", "hardware", "command"], files, text_columns=5)]
    for workload in dict.fromkeys(workload for workload, _ in lines):
        own = [line for key, series in lines.items() if key[0] == workload for line in series]
        title = f"History of {workload.model}: {workload.describe()}"
        history.append(Table(title, [*header, "peak GiB", "error vs fp32"], own, text_columns=4))
    return history
