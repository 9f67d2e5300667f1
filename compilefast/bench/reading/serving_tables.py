"""The tables of a run's serving rows."""

import math
from dataclasses import replace

from compilefast.bench.reading import bars, serving, summary
from compilefast.bench.reading.render import Table, number
from compilefast.bench.reading.summary import Rows
from compilefast.bench.reading.tables import weights_of
from compilefast.bench.results import OK, Errors, Row, Run, Serving
from compilefast.bench.traffic import LORA_RANK


def report(run: Run) -> list[Table]:
    """Empty for a run without serving rows."""
    tables = []
    for workload, rows in summary.by_workload(run).items():
        label = summary.label_of(workload, run)
        if any(row.serving and row.serving.stream for row in rows.values()):
            tables.append(stream_table(label, rows))
        tables += [
            change_table(label, row, row.serving)
            for row in rows.values()
            if row.serving and row.serving.changes
        ]
    soaked = [(row, measured) for row, measured in serving.rows_of(run) if measured.soak]
    return tables + ([soak_table(soaked, run)] if soaked else []) + bars.serving_bar_tables(run)


def stream_table(label: str, rows: Rows) -> Table:
    streams = {name: row.serving.stream for name, row in rows.items() if row.serving}
    longest = max(streams.values(), key=len)
    lines = [
        [str(index + 1), timed.request.describe(), timed.request.change]
        + [
            f"{stream[index].wall_ms / 1000:.2f}" if index < len(stream) else "-"
            for stream in streams.values()
        ]
        for index, timed in enumerate(longest)
    ]
    worst = [number(serving.new_size_s(_stream_only(rows[name])), "+.2f") for name in streams]
    lines.append(["", "worst new size", "over warm", *worst])
    notes = [f"{row.variant}: {row.status}" for row in rows.values() if row.status != OK]
    for name, stream in streams.items():
        if shared := [str(index) for index, timed in enumerate(stream, 1) if timed.while_preparing]:
            notes.append(f"{name}: made while other workers could be busy: request {' and '.join(shared)}.")
    title = f"{label}: seconds for each request of the stream, {weights_of([*rows.values()])}"
    return Table(title, ["request", "size", "change", *streams], lines, notes, text_columns=3)


def change_table(label: str, row: Row, measured: Serving) -> Table:
    lines = [
        [
            timed.request.change,
            timed.request.describe(),
            f"{timed.setup_ms / 1000:.2f}",
            f"{timed.wall_ms / 1000:.2f}",
            f"{extra:+.2f}",
        ]
        for timed in measured.changes
        if (extra := serving.extra_s(timed, measured.changes)) is not None
    ]
    notes = [] if row.status == OK else [f"{row.variant}: {row.status}"]
    adapted = serving.with_lora(row)
    if adapted and (speed := summary.speed_of(adapted)) and (plain := summary.speed_of(row)):
        notes.append(
            f"{speed.it_per_s:.1f} it/s with an unfused rank-{LORA_RANK} LoRA, and {plain.it_per_s:.1f} with "
            f"none: {serving.lora_speed(row)}."
        )
    header = ["change", "to", "diffusers' own s", "first image s", "over warm s"]
    title = f"{label}, {row.variant}: the first image after a change, {weights_of([row])}"
    return Table(title, header, lines, notes, text_columns=2)


def soak_table(soaked: list[tuple[Row, Serving]], run: Run) -> Table:
    lines, notes = [], []
    for row, measured in soaked:
        label, checks = summary.label_of(row.workload, run), measured.soak
        errors = [_worst_error(check.accuracy) for check in checks]
        stale = [_worst_error(check.stale_accuracy) for check in checks if check.stale_accuracy]
        lines.append(
            [
                label,
                row.variant,
                f"{serving.soak_differing(row)} of {len(checks)}",
                f"{max(errors):.1e}",
                number(min(stale, default=None), ".1e"),
                f"{checks[len(checks) // 2 - 1].reserved_bytes / 2**30:.2f}",
                f"{checks[-1].reserved_bytes / 2**30:.2f}",
            ]
        )
        for reason, count in measured.soak_fallbacks.items():
            notes.append(f"{label}, {row.variant}: fell back: {reason} ({count})")
    header = ["model", "variant", "differ", "worst error vs eager", "least with a stale LoRA"]
    title = f"The soak, {weights_of([row for row, _ in soaked])}"
    return Table(title, [*header, "GiB half way", "GiB at the end"], lines, notes, text_columns=2)


def _stream_only(row: Row) -> Row:
    return replace(row, serving=row.serving and replace(row.serving, changes=[]))


def _worst_error(accuracy: dict[str, Errors]) -> float:
    """Infinite for an output that was not finite, or had another size."""
    errors = (errors.against_eager for errors in accuracy.values())
    return max((math.inf if error is None else error for error in errors), default=math.inf)
