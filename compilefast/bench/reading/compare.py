"""Verdicts on a new run against a base run."""

from dataclasses import dataclass, field

from compilefast.bench.errors import BadInput, choose
from compilefast.bench.reading import serving, summary
from compilefast.bench.reading.ratios import Ratio, is_above, ratio_of_medians
from compilefast.bench.reading.regressions import regressions_of
from compilefast.bench.reading.render import Table, number
from compilefast.bench.results import OK, PASSED, PENDING, Row, Run, Workload

DEFAULT_THRESHOLD = 0.05
FASTER, SLOWER, SAME, INCONCLUSIVE = "faster", "slower", "same", "inconclusive"
WORSE, FAILED, NEW, MISSING, UNFINISHED = "worse", "failed", "new", "missing", "unfinished"


@dataclass
class Comparison:
    """One line of the table, and of the JSON."""

    workload: Workload
    variant: str
    verdict: str
    base_ms: float | None  # the median wall clock
    new_ms: float | None
    time_ratio: Ratio | None = None  # new over base
    regressions: dict[str, str] = field(default_factory=dict)  # what got worse, and how
    warnings: list[str] = field(default_factory=list)


def compare(
    base: Run, new: Run, threshold: float = DEFAULT_THRESHOLD, pair: tuple[str, str] | None = None
) -> list[Comparison]:
    """Rows are matched by workload and variant; with `pair`, one variant of `base` meets another of `new`."""
    if base.environment.gpu != new.environment.gpu:
        raise BadInput(
            f"times from different GPU models cannot be compared: the base ran on "
            f"{base.environment.gpu or 'no GPU'}, and the new run on {new.environment.gpu or 'no GPU'}"
        )
    before, after = ({row.key: row for row in run.rows} for run in (base, new))
    if pair is not None:
        before, after = _only(base, pair[0], " to ".join(pair)), _only(new, pair[1], " to ".join(pair))
    lines = []
    for workload, variant in before | after:
        rows = before.get((workload, variant)), after.get((workload, variant))
        lines.append(_judge(workload, variant, *rows, threshold))
        if any(with_lora := [serving.with_lora(row) for row in rows]):
            lines.append(_judge(workload, f"{variant} with a LoRA", with_lora[0], with_lora[1], threshold))
    return lines


def why_incomplete(lines: list[Comparison]) -> str | None:
    if not any(line.time_ratio or line.verdict in (SAME, WORSE) for line in lines):
        return "nothing was compared: no workload and variant has a measurement in both files"
    if unfinished := sum(line.verdict == UNFINISHED for line in lines):
        return f"the new run has not finished {unfinished} of the base's rows; go on with it by --resume"
    return None


def differences(base: Run, new: Run) -> list[str]:
    """In the conditions, which can move figures with no change in the code."""
    before, after = (
        {"The CPU": run.environment.cpu, "The driver": run.environment.driver, **run.environment.versions}
        | {"--caches": run.caches}
        for run in (base, new)
    )
    changed = [name for name in before if after.get(name, before[name]) != before[name]]
    return [f"{name} went from {before[name]} to {after[name]}." for name in changed]


def comparison_table(lines: list[Comparison], base: Run, new: Run, threshold: float) -> Table:
    cells, notes = [], []
    for line in lines:
        change = "-"
        if ratio := line.time_ratio:
            change = f"{ratio.value - 1:+.1%} ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})"
        words = [line.workload.model, line.workload.describe(), line.variant, line.verdict]
        times = [number(line.base_ms, ".1f"), number(line.new_ms, ".1f"), change]
        cells.append([*words, ", ".join(line.regressions) or "-", *times])
        remarks = [*line.regressions.items(), *(("warning", warning) for warning in line.warnings)]
        notes += [f"{line.workload.label}, {line.variant}: {name}: {text}" for name, text in remarks]
    header = ["model", "workload", "variant", "verdict", "regressions", "base median ms", "new median ms"]
    commits = " to ".join((run.environment.commit or "unknown")[:12] for run in (base, new))
    title = f"From commit {commits} on {new.environment.hardware}; times count from {100 * threshold:g}%"
    notes += differences(base, new)
    return Table(title, [*header, "change in time (95%)"], cells, notes, text_columns=5)


def _only(run: Run, name: str, label: str) -> dict[tuple[Workload, str], Row]:
    variant = choose("variant", name, (row.variant for row in run.rows))
    return {(row.workload, label): row for row in run.rows if row.variant == variant}


def _judge(
    workload: Workload, variant: str, base: Row | None, new: Row | None, threshold: float
) -> Comparison:
    line = Comparison(workload, variant, MISSING, summary.median_ms(base), summary.median_ms(new))
    if base and base.status not in PASSED:
        line.warnings.append(f"in the base it is {summary.outcome(base)}")
    if new is None:
        line.warnings.append("the new run does not have it")
    elif new.status == PENDING:
        line.verdict = UNFINISHED if line.base_ms else MISSING
    elif new.failed or (new.status != OK and line.base_ms):
        line.verdict, line.regressions = FAILED, {"status": summary.outcome(new)}
    elif base and line.base_ms:
        _judge_figures(line, base, new, threshold)
    elif base and base.status == new.status in PASSED:  # neither has a speed
        line.regressions = dict(regressions_of(base, new)) if base.variant == new.variant else {}
        line.verdict = WORSE if line.regressions else SAME
        line.warnings.append(f"its time is not compared: {new.cause}")
    elif new.status in PASSED:
        line.verdict = NEW
    return line


def _judge_figures(line: Comparison, base: Row, new: Row, threshold: float) -> None:
    before, after = summary.wall_times(base), summary.wall_times(new)
    line.time_ratio = ratio_of_medians(after, before)
    is_always_slower = is_above(after, before, 1 + threshold)
    line.verdict = SLOWER if is_always_slower else _verdict_on(line.time_ratio, threshold)
    for side, row in (("base", base), ("new run", new)):
        line.warnings += [f"in the {side}, {remark}" for remark in summary.outlier_remarks(row)]
    if base.memory_limit != new.memory_limit:
        line.warnings.append(f"its memory_limit went from {base.memory_limit} to {new.memory_limit}")
    if line.verdict == INCONCLUSIVE:
        line.warnings.append("the times are too noisy for a verdict; run more rounds, on a quiet machine")
    if line.verdict == SLOWER:
        line.regressions["time"] = f"the median went from {line.base_ms:.1f} to {line.new_ms:.1f} ms"
    others = dict(regressions_of(base, new))
    if base.variant != new.variant:  # two variants differ in these by design
        line.warnings += [f"{name}: {text}" for name, text in others.items()]
    elif others:
        line.regressions |= others
        line.verdict = SLOWER if line.verdict == SLOWER else WORSE


def _verdict_on(time_ratio: Ratio, threshold: float) -> str:
    """A change has to be both beyond the threshold and beyond the noise; "same" has to be shown too."""
    slow, fast = 1 + threshold, 1 / (1 + threshold)
    if time_ratio.value > slow and time_ratio.low > 1:
        return SLOWER
    if time_ratio.value < fast and time_ratio.high < 1:
        return FASTER
    return SAME if fast <= time_ratio.low and time_ratio.high <= slow else INCONCLUSIVE
