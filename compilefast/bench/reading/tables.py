"""The tables of one run."""

import math
from collections.abc import Iterable

from compilefast.bench.reading import summary
from compilefast.bench.reading.render import Table, number
from compilefast.bench.reading.summary import Rows
from compilefast.bench.results import CHECKED, OK, Row, Run, Workload
from compilefast.bench.tolerances import FP8_LIMIT, FP8_RATIO_IN_BF16, least_psnr_db
from compilefast.bench.variants import EAGER, STOCK

_KERNEL_NAME_CHARACTERS = 100


def environment_table(run: Run) -> Table:
    machine = run.environment
    cards = f"{machine.gpus} x {machine.gpu}" if machine.gpus > 1 else machine.gpu
    facts = {
        "GPU": f"{cards}, driver {machine.driver or 'unknown'}" if machine.gpu else "none",
        "CPU": machine.cpu + (f", {machine.cores} cores" if machine.cores else ""),
        "libraries": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        "commit": machine.commit or "unknown",
        "command": run.command,
        "started": run.started,
        "rounds": str(run.rounds),
    }
    lines = [list(fact) for fact in facts.items()]
    for later in run.continuations:
        where = f"commit {later.environment.commit or 'unknown'}, on {later.environment.cpu}"
        lines += [["continued", f"{later.started}, at {where}"], ["with", later.command]]
    return Table("The run", ["what", "value"], lines, text_columns=2)


def speed_table(workload: Workload, rows: Rows) -> Table:
    baselines = {label: rows[name] for name, label in ((EAGER, "eager"), (STOCK, "stock")) if name in rows}
    lines = [
        [row.variant, row.status, speed_cell(row), number(summary.wall_ms(row), ".0f")]
        + ["-" if peer is row else str(summary.speedup(row, peer) or "-") for peer in baselines.values()]
        for row in rows.values()
    ]
    header = ["variant", "status", "it/s", "wall ms", *(f"over {label} (95%)" for label in baselines)]
    notes = [f"{row.variant}: {summary.outcome(row)}" for row in rows.values() if row.cause]
    notes += [
        f"{row.variant}: {note}" for row in rows.values() for note in row.notes + summary.outlier_remarks(row)
    ]
    remarks = "".join(dict.fromkeys(f" ({row.weights_note})" for row in rows.values() if row.weights_note))
    return Table(f"{workload.model}: {workload.describe()}{remarks}", header, lines, notes, text_columns=2)


def cost_table(workload: Workload, rows: Rows) -> Table:
    states = list(dict.fromkeys(state for row in rows.values() for state in row.first_image_s))
    lines = []
    for row in rows.values():
        stages, pays_off = summary.stage_ms(row), summary.images_to_pay_off(row, rows)
        lines.append(
            [
                row.variant,
                *(number(stages.get(stage), ".1f") for stage in summary.STAGES),
                number(summary.tflop_per_s(row), ".3g"),
                *(number(row.first_image_s.get(state), ".1f") for state in states),
                "never" if pays_off == math.inf else number(pays_off, ".0f"),
                number(summary.peak_gib(row), ".2f"),
            ]
        )
    header = ["variant", *(f"{stage} ms" for stage in summary.STAGES.values()), "TFLOP/s"]
    header += [*(f"first image s, {state} caches" for state in states), "images to pay off", "peak GiB"]
    notes = [f"{row.variant}: {fallback_text(row.fallbacks)}" for row in rows.values() if row.fallbacks]
    if beside := max(row.prepared_beside for row in rows.values()):
        notes.append(f"Workers started beside up to {beside} others, which lengthens first-image times.")
    for scheduler, vae in dict.fromkeys((row.scheduler_class, row.vae_dtype) for row in rows.values()):
        if scheduler:
            notes.append(scheduler + (f"; VAE in {vae}." if vae else "."))
    title = f"{workload.model}: stages, start-up and memory, {weights_of(rows.values())}"
    return Table(title, header, lines, notes)


def accuracy_table(workload: Workload, rows: Rows) -> Table:
    lines = [
        [
            row.variant,
            *(number(summary.worst_error(row, kind), ".1e") for kind in ("against_eager", "against_fp32")),
            number(summary.error_over_eagers(row), ".2f", "x"),
            number(row.denoiser_calls, "d"),
            *(number(decibels, ".1f") for decibels in (row.psnr_db, least_psnr_db(row))),
        ]
        for row in rows.values()
    ]
    header = ["variant", "error vs eager", "error vs fp32", "over eager's own", "denoiser calls"]
    title = f"{workload.model}: accuracy, {weights_of(rows.values())}"
    notes = lossy_notes(rows.values())
    return Table(title, [*header, "PSNR dB vs eager", "least PSNR to pass"], lines, notes)


def speed_cell(row: Row | None) -> str:
    """It/s. A variant that is meant to change the image has its distance from eager's beside it."""
    if row is None or row.status != OK:
        return "-"
    is_shown = row.changes_the_image and row.psnr_db is not None
    return f"{summary.it_per_s(row):.1f}" + (f" ({row.psnr_db:.0f} dB)" if is_shown else "")


def lossy_notes(rows: Iterable[Row]) -> list[str]:
    notes, changing = [], [row for row in rows if row.changes_the_image and row.status in (OK, CHECKED)]
    for variant in summary.variants_of(changing):
        own = [row for row in changing if row.variant == variant]
        worst = max(summary.worst_error(row, "against_fp32") or 0.0 for row in own)
        how = (
            f"a denoiser call is off by up to {worst:.1%} against fp32, where its gate allows {FP8_LIMIT:.0%}"
        )
        if any(row.workload.dtype == "bf16" for row in own):
            how += f", and in bf16 at most {FP8_RATIO_IN_BF16:g} times eager's error"
        notes.append(f"{variant} changes the image: {'it is declared lossy' if own[0].lossy else how}.")
    if any(row.psnr_db is not None for row in changing):
        notes.append("A figure in dB is the PSNR of the finished image against eager's.")
    return notes


def apart_notes(run: Run) -> list[str]:
    """For workloads whose variants did not all take turns, as after `--redo` or when memory was short."""
    labels: dict[str, list[str]] = {}
    for workload, rows in summary.by_workload(run).items():
        groups: dict[tuple[int | None, str], list[str]] = {}
        for row in filter(summary.wall_times, rows.values()):
            groups.setdefault((row.group, summary.commit_of(row, run)), []).append(row.variant)
        if len(groups) > 1:
            at = " at commit {}" if len({commit for _, commit in groups}) > 1 else ""
            parts = (", ".join(names) + at.format(commit) for (_, commit), names in groups.items())
            labels.setdefault("; ".join(parts), []).append(workload.label)
    drift = "An interval between these leaves out the drift from one to the other."
    return [
        f"{', '.join(each)}: timed in separate rounds: {parts}. {drift}" for parts, each in labels.items()
    ]


def kernel_table(row: Row, kernels: list[tuple[str, int, float]]) -> Table:
    lines = [[name[:_KERNEL_NAME_CHARACTERS], str(calls), f"{ms:.2f}"] for name, calls, ms in kernels]
    title = f"Top kernels of one image: {row.workload.model}, {row.variant}, {weights_of([row])}"
    return Table(title, ["kernel", "calls", "ms"], lines)


def weights_of(rows: Iterable[Row]) -> str:
    kinds = dict.fromkeys((row.workload.weights, row.weights_note) for row in rows)
    return " and ".join(f"{kind} weights" + (f" ({note})" if note else "") for kind, note in kinds)


def fallback_text(fallbacks: dict[str, int]) -> str:
    return "fell back: " + "; ".join(f"{reason} ({count})" for reason, count in fallbacks.items())
