"""The tables of where the GPU's time goes, beside the least that the arithmetic could take."""

from statistics import fmean

from compilefast.bench.kernel_kinds import KINDS
from compilefast.bench.reading import summary
from compilefast.bench.reading.render import Table, number
from compilefast.bench.reading.tables import weights_of
from compilefast.bench.results import OK, Breakdown, Row, Run

Profiled = list[tuple[Row, Breakdown]]


def report(run: Run) -> list[Table]:
    """Empty for a run in which no row has a breakdown."""
    profiled = [(row, row.breakdown) for row in run.rows if row.breakdown and row.status == OK]
    decoded = [(row, parts) for row, parts in profiled if parts.decode_ms]
    return [make(rows, run) for make, rows in ((step_table, profiled), (decode_table, decoded)) if rows]


def step_table(profiled: Profiled, run: Run) -> Table:
    rates: dict[str, float] = {}  # the best: each row measures it once, and a warm card runs slower
    for row, parts in profiled:
        rates[_precision(row)] = max(rates.get(_precision(row), 0.0), parts.gemm_tflop_per_s)
    lines, kinds = [], _kinds_in([parts.step_ms for _, parts in profiled])
    for row, parts in profiled:
        timed = fmean(sample.step_ms for sample in row.samples)
        floor = None
        if row.denoise_flops and (rate := rates[_precision(row)]):
            floor = row.denoise_flops / row.samples[0].unet_calls / rate / 1e9
        over_floor = number(timed / floor if floor else None, ".2f", "x")
        lines.append([*_line(row, run, kinds, parts.step_ms, timed), number(floor, ".2f"), over_floor])
    measured = ", ".join(f"{rate:.0f} TFLOP/s in {precision}" for precision, rate in rates.items())
    notes = [f"The floor is eager's arithmetic at this card's rate on one large product: {measured}."]
    variants = {row.variant for row, _ in profiled}
    expected = [row for row in run.rows if row.variant in variants and row.serving is None]
    if missing := [row for row in expected if not (row.breakdown and row.status == OK)]:
        names = "; ".join(f"{summary.label_of(row.workload, run)}, {row.variant}" for row in missing)
        notes.append(f"No breakdown for {len(missing)} of {len(expected)} rows: {names}.")
    header = [*_header(kinds), "floor", "timed over floor"]
    return Table(_title("a denoising step", profiled, run), header, lines, notes, text_columns=2)


def decode_table(profiled: Profiled, run: Run) -> Table:
    kinds = _kinds_in([parts.decode_ms for _, parts in profiled])
    lines = [_line(row, run, kinds, parts.decode_ms, summary.stage_ms(row)["vae"]) for row, parts in profiled]
    return Table(_title("the VAE decode", profiled, run), _header(kinds), lines, text_columns=2)


def _precision(row: Row) -> str:
    return "fp8" if row.is_fp8 else row.workload.dtype


def _kinds_in(times: list[dict[str, float]]) -> list[str]:
    return [kind for kind in KINDS if any(ms_by_kind.get(kind) for ms_by_kind in times)]


def _header(kinds: list[str]) -> list[str]:
    return ["model", "variant", *kinds, "all, profiled", "timed"]


def _line(row: Row, run: Run, kinds: list[str], ms_by_kind: dict[str, float], timed_ms: float) -> list[str]:
    figures = [*(ms_by_kind.get(kind) or None for kind in kinds), sum(ms_by_kind.values()), timed_ms]
    return [summary.label_of(row.workload, run), row.variant, *(number(ms, ".2f") for ms in figures)]


def _title(what: str, profiled: Profiled, run: Run) -> str:
    weights = weights_of(row for row, _ in profiled)
    return f"Milliseconds of {what} by kind of kernel, on {run.environment.hardware}, {weights}"
