"""The tables of a run's serving rows."""

import math
from itertools import zip_longest

from compilefast.bench.reading import serving, summary
from compilefast.bench.reading.render import Table, number
from compilefast.bench.reading.summary import Rows
from compilefast.bench.reading.tables import fallback_text, weights_of
from compilefast.bench.results import OK, Errors, Row, Run, Serving
from compilefast.bench.traffic import FIRST_IMAGE, LORA_RANK, SEEN


def report(run: Run) -> list[Table]:
    """Empty for a run without serving rows."""
    tables = []
    for workload, rows in summary.by_workload(run).items():
        label = summary.label_of(workload, run)
        if any(row.serving and row.serving.stream for row in rows.values()):
            tables.append(stream_table(label, rows))
        for row in rows.values():
            if row.serving and row.serving.changes:
                tables.append(change_table(label, row, row.serving))
    tested = [(row, measured) for row, measured in serving.rows_of(run) if measured.soak]
    return tables + ([endurance_table(tested, run)] if tested else []) + target_tables(run)


def target_tables(run: Run) -> list[Table]:
    """For the rows that were to have LoRAs, one for each set of targets."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in run.rows:
        if row.takes_changes:
            groups.setdefault(tuple(serving.targets_of(row)), []).append(row)
    return [_target_table(tested, run) for tested in groups.values()]


def _target_table(tested: list[Row], run: Run) -> Table:
    rows = {f"{summary.label_of(row.workload, run)}, {row.variant}": row for row in tested}
    targets = serving.targets_of(tested[0]).values()
    lines = [[target.name, target.goal, *map(target.cell, tested)] for target in targets]
    notes = ["A LoRA's figures leave out the time that diffusers takes to load and choose it."]
    for label, row in rows.items():
        if requests := [check.request for check in row.serving.soak] if row.serving else []:
            sizes, loras = {(each.height, each.width) for each in requests}, {each.lora for each in requests}
            notes.append(f"{label}: {len(requests)} requests over {len(sizes)} sizes and {len(loras)} LoRAs.")
        if row.status != OK:
            notes.append(f"{label}: {summary.outcome(row)}")
    title = f"Serving targets on {run.environment.hardware}, {weights_of(tested)}"
    return Table(title, ["figure", "target", *rows], lines, notes, text_columns=2)


def stream_table(label: str, rows: Rows) -> Table:
    streams = {name: row.serving.stream for name, row in rows.items() if row.serving}
    lines = []
    for index, made in enumerate(zip_longest(*streams.values()), 1):
        request = next(timed.request for timed in made if timed)
        seconds = (f"{timed.wall_ms / 1000:.2f}" if timed else "-" for timed in made)
        lines.append([str(index), request.describe(), request.change, *seconds])
    for change in dict.fromkeys(line[2] for line in lines if line[2] not in (FIRST_IMAGE, SEEN)):
        worst = (serving.worst_extra_s(change, rows[name], with_changes=False) for name in streams)
        lines.append(["", f"worst {change}", "over warm", *(number(extra, "+.2f") for extra in worst)])
    notes = [f"{row.variant}: {row.status}" for row in rows.values() if row.status != OK]
    for name, stream in streams.items():
        if shared := [str(index) for index, timed in enumerate(stream, 1) if timed.while_preparing]:
            notes.append(f"{name}: made while other workers could be busy: request {' and '.join(shared)}.")
    title = f"{label}: seconds for each request of the stream, {weights_of(rows.values())}"
    return Table(title, ["request", "size", "change", *streams], lines, notes, text_columns=3)


def change_table(label: str, row: Row, measured: Serving) -> Table:
    lines = []
    for timed in measured.changes:
        if (extra := serving.extra_s(timed, measured.changes)) is not None:
            seconds = (f"{ms / 1000:.2f}" for ms in (timed.setup_ms, timed.wall_ms))
            figures = *seconds, f"{extra:+.2f}", number(timed.recordings, "d")
            lines.append([timed.request.change, timed.request.describe(), *figures])
    notes = [] if row.status == OK else [f"{row.variant}: {row.status}"]
    if (adapted := serving.with_lora(row)) and row.status == OK:
        notes.append(
            f"{summary.it_per_s(adapted):.1f} it/s with an unfused rank-{LORA_RANK} LoRA, and "
            f"{summary.it_per_s(row):.1f} with none: {serving.lora_speed(row)}."
        )
    header = ["change", "to", "diffusers' own s", "first image s", "over warm s", "recordings"]
    title = f"{label}, {row.variant}: the first image after a change, {weights_of([row])}"
    return Table(title, header, lines, notes, text_columns=2)


def endurance_table(tested: list[tuple[Row, Serving]], run: Run) -> Table:
    lines, notes = [], []
    for row, measured in tested:
        label, checks = summary.label_of(row.workload, run), measured.soak
        worst = max(_worst_error(check.accuracy) for check in checks)
        stale = [_worst_error(check.stale_accuracy) for check in checks if check.stale_accuracy]
        errors = (number(error, ".1e") for error in (worst, min(stale, default=None)))
        memory = (f"{checks[index].reserved_bytes / 2**30:.2f}" for index in (len(checks) // 2 - 1, -1))
        lines.append([label, row.variant, f"{serving.differing(row)} of {len(checks)}", *errors, *memory])
        if measured.soak_fallbacks:
            notes.append(f"{label}, {row.variant}: {fallback_text(measured.soak_fallbacks)}")
    header = ["model", "variant", "differ", "worst error vs eager", "least with a stale LoRA"]
    title = f"The endurance test, {weights_of(row for row, _ in tested)}"
    return Table(title, [*header, "GiB half way", "GiB at the end"], lines, notes, text_columns=2)


def _worst_error(accuracy: dict[str, Errors]) -> float:
    """Infinite for an output that was not finite, or had another size."""
    errors = (errors.against_eager for errors in accuracy.values())
    return max((math.inf if error is None else error for error in errors), default=math.inf)
