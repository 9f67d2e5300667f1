"""The tables of one run."""

import math

from compilefast.bench.reading import summary
from compilefast.bench.reading.render import Table, number
from compilefast.bench.reading.summary import Rows
from compilefast.bench.results import OK, Row, Run, Workload
from compilefast.bench.variants import EAGER, FP8_LIMIT, FUSED, STOCK

_KERNEL_NAME_CHARACTERS = 100


def report(run: Run) -> list[Table]:
    tables = [environment_table(run)]
    for workload, rows in summary.by_workload(run).items():
        tables += [speed_table(workload, rows), stage_table(workload, rows)]
        tables.append(cost_table(workload, rows, run.caches))
    return tables


def environment_table(run: Run) -> Table:
    machine = run.environment
    facts = {
        "GPU": f"{machine.gpu}, driver {machine.driver or 'unknown'}" if machine.gpu else "none",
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
    lines = []
    for row in rows.values():
        speed = summary.speed_of(row)
        ratios = [(summary.speedup(row, baseline), baseline) for baseline in baselines.values()]
        lines.append(
            [
                row.variant,
                row.status,
                number(speed.it_per_s if speed else None, ".1f"),
                number(speed.wall_ms if speed else None, ".0f"),
                *("-" if ratio is None or baseline is row else str(ratio) for ratio, baseline in ratios),
            ]
        )
    header = ["variant", "status", "it/s", "wall ms", *(f"over {label} (95%)" for label in baselines)]
    notes = [f"{row.variant}: {row.status}: {row.cause}" for row in rows.values() if row.cause]
    notes += [f"{row.variant}: {note}" for row in rows.values() for note in row.notes]
    return Table(title_of(workload, rows), header, lines, notes + _group_notes(rows), text_columns=2)


def stage_table(workload: Workload, rows: Rows) -> Table:
    lines = [
        [row.variant, *(f"{ms:.1f}" for ms in speed.stage_ms.values()), number(speed.tflop_per_s, ".3g")]
        for row in rows.values()
        if (speed := summary.speed_of(row))
    ]
    header = ["variant", *(f"{stage} ms" for stage in summary.STAGES.values()), "TFLOP/s"]
    return Table(f"{workload.model}: stages, {weights_of([*rows.values()])}", header, lines)


def cost_table(workload: Workload, rows: Rows, caches: str) -> Table:
    states = ["cold", "warm"] if caches == "both" else [caches]
    has_psnr = any(row.psnr_db is not None for row in rows.values())
    lines = []
    for row in rows.values():
        pays_off = summary.images_to_pay_off(row, rows)
        lines.append(
            [
                row.variant,
                *(number(row.first_image_s.get(state), ".1f") for state in states),
                "never" if pays_off == math.inf else number(pays_off, ".0f"),
                number(summary.peak_gib(row), ".2f"),
                number(summary.worst_error(row, "against_eager"), ".1e"),
                number(summary.worst_error(row, "against_fp32"), ".1e"),
                number(summary.error_over_eagers(row), ".2f", "x"),
                *([number(row.psnr_db, ".1f")] if has_psnr else []),
            ]
        )
    header = [
        "variant",
        *(f"first image s, {state} caches" for state in states),
        "images to pay off",
        "peak GiB",
    ]
    header += [
        "error vs eager",
        "error vs fp32",
        "over eager's own",
        *(["PSNR dB vs eager"] if has_psnr else []),
    ]
    notes = [f"{row.variant}: {fallback_text(row)}" for row in rows.values() if row.fallbacks]
    notes += fp8_notes([*rows.values()])
    if beside := max(row.prepared_beside for row in rows.values()):
        notes.append(f"Workers started beside up to {beside} others, which lengthens first-image times.")
    for scheduler, vae in dict.fromkeys((row.scheduler_class, row.vae_dtype) for row in rows.values()):
        if scheduler:
            notes.append(scheduler + (f"; VAE in {vae}." if vae else "."))
    return Table(
        f"{workload.model}: start-up, memory and accuracy, {weights_of([*rows.values()])}",
        header,
        lines,
        notes,
    )


def headline_table(run: Run, variant: str = FUSED) -> Table:
    groups = summary.by_workload(run)
    names = list(dict.fromkeys(row.variant for row in run.rows))
    lines = []
    for workload, rows in groups.items():
        label = summary.label_of(workload, run)
        speeds = [summary.speed_of(rows[name]) if name in rows else None for name in names]
        starts = [summary.first_image_s(rows[name]) if name in rows else None for name in (STOCK, variant)]
        lines.append(
            [
                summary.with_size(label, workload.model, workload.height, workload.width, workload.steps),
                *(number(speed.it_per_s if speed else None, ".1f") for speed in speeds),
                str(summary.speedup(rows.get(variant), rows.get(STOCK)) or "-"),
                " / ".join(number(start, ".0f", " s") for start in starts),
            ]
        )
    header = ["model", *names, f"{variant} over stock, whole image (95%)", f"first image, stock / {variant}"]
    settings = dict.fromkeys(f"{each.dtype}, batch {each.batch}, {each.scheduler}" for each in groups)
    title = f"Denoising it/s on {run.environment.hardware}: {'; '.join(settings)}, {weights_of(run.rows)}"
    notes = [f"{row.workload.model}, {row.variant}: {row.status}" for row in run.rows if row.status != OK]
    return Table(title, header, lines, notes + fp8_notes(run.rows))


def fp8_notes(rows: list[Row]) -> list[str]:
    errors: dict[str, list[float]] = {}
    for row in rows:
        if row.is_fp8 and row.status == OK:
            errors.setdefault(row.variant, []).append(summary.worst_error(row, "against_fp32") or 0.0)
    return [
        f"{variant} changes the image: a UNet call is off by up to {max(found):.1%} against fp32, "
        f"where its gate allows {FP8_LIMIT:.0%}."
        for variant, found in errors.items()
    ]


def kernel_table(row: Row, kernels: list[tuple[str, int, float]]) -> Table:
    lines = [[name[:_KERNEL_NAME_CHARACTERS], str(calls), f"{ms:.2f}"] for name, calls, ms in kernels]
    title = f"Top kernels of one image: {row.workload.model}, {row.variant}, {weights_of([row])}"
    return Table(title, ["kernel", "calls", "ms"], lines)


def title_of(workload: Workload, rows: Rows) -> str:
    notes = dict.fromkeys(f" ({row.weights_note})" for row in rows.values() if row.weights_note)
    return f"{workload.model}: {workload.describe()}{''.join(notes)}"


def weights_of(rows: list[Row]) -> str:
    kinds = (
        f"{row.workload.weights} weights" + (f" ({row.weights_note})" if row.weights_note else "")
        for row in rows
    )
    return " and ".join(dict.fromkeys(kinds))


def fallback_text(row: Row) -> str:
    return "fell back: " + "; ".join(f"{reason} ({count})" for reason, count in row.fallbacks.items())


def _group_notes(rows: Rows) -> list[str]:
    groups: dict[int, list[str]] = {}
    for row in rows.values():
        if row.group is not None:
            groups.setdefault(row.group, []).append(row.variant)
    if len(groups) < 2:
        return []
    return [
        "Rounds were interleaved only within these groups: "
        + "; ".join(map(", ".join, groups.values()))
        + "."
    ]
