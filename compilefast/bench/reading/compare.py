"""Verdicts on a new run against a base run."""

from dataclasses import dataclass

from compilefast.bench.errors import BadInput, choose
from compilefast.bench.reading import serving, summary
from compilefast.bench.reading.bars import SERVING_BARS
from compilefast.bench.reading.ratios import Ratio
from compilefast.bench.reading.render import Table, number
from compilefast.bench.results import OK, Row, Run, Workload

DEFAULT_THRESHOLD = 0.05
FASTER, SLOWER, SAME, INCONCLUSIVE = "faster", "slower", "same", "inconclusive"
FAILED, NEW, MISSING = "failed", "new", "missing"
MISSED_BAR = "missed a bar"


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    variant: str
    verdict: str
    base: Row | None
    new: Row | None
    time_ratio: Ratio | None  # new over base, by wall clock
    lost_bars: tuple[str, ...] = ()

    @property
    def blocks(self) -> bool:
        return self.verdict in (SLOWER, FAILED, MISSED_BAR)


def verdict_of(time_ratio: Ratio, threshold: float) -> str:
    """A change has to be both beyond the threshold and beyond the noise; "same" has to be shown too."""
    slow, fast = 1 + threshold, 1 / (1 + threshold)
    if time_ratio.value > slow and time_ratio.low > 1:
        return SLOWER
    if time_ratio.value < fast and time_ratio.high < 1:
        return FASTER
    return SAME if fast <= time_ratio.low and time_ratio.high <= slow else INCONCLUSIVE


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
        before, after = (
            _only(run, name, " to ".join(pair)) for run, name in zip((base, new), pair, strict=True)
        )
    comparisons = []
    for workload, variant in before | after:
        rows = before.get((workload, variant)), after.get((workload, variant))
        comparisons.append(_judge(workload, variant, *rows, threshold))
        base_lora, new_lora = map(serving.with_lora, rows)
        if base_lora or new_lora:
            comparisons.append(_judge(workload, f"{variant} with a LoRA", base_lora, new_lora, threshold))
    return comparisons


def comparison_table(comparisons: list[Comparison], base: Run, new: Run, threshold: float) -> Table:
    lines, notes = [], []
    for item in comparisons:
        speeds = [summary.speed_of(row) if row else None for row in (item.base, item.new)]
        lines.append(
            [
                item.workload.model,
                item.workload.describe(),
                item.variant,
                item.verdict,
                *(number(speed.wall_ms if speed else None, ".1f") for speed in speeds),
                _change(item.time_ratio),
                *(number(speed.it_per_s if speed else None, ".1f") for speed in speeds),
            ]
        )
        notes += [f"{item.workload.model}, {item.variant}: {lost}" for lost in item.lost_bars]
        for side, row in (("base", item.base), ("new", item.new)):
            if row is not None and row.status != OK:
                status = f"{row.status}: {row.cause}" if row.cause else row.status
                notes.append(f"{item.workload.model}, {item.variant}, {side}: {status}")
    if base.environment.cpu != new.environment.cpu:
        notes.append(f"The CPUs differ, which moves times: {base.environment.cpu} and {new.environment.cpu}.")
    for name, version in new.environment.versions.items():
        if base.environment.versions.get(name, version) != version:
            notes.append(f"{name} went from {base.environment.versions[name]} to {version}.")
    header = ["model", "workload", "variant", "verdict", "base ms", "new ms", "change in time (95%)"]
    commits = " to ".join(run.environment.commit or "an unknown commit" for run in (base, new))
    title = f"From {commits} on {new.environment.hardware}; changes count from {100 * threshold:g}%"
    return Table(title, [*header, "base it/s", "new it/s"], lines, notes, text_columns=4)


def _only(run: Run, name: str, label: str) -> dict[tuple[Workload, str], Row]:
    variant = choose("variant", name, (row.variant for row in run.rows))
    return {(row.workload, label): row for row in run.rows if row.variant == variant}


def _judge(
    workload: Workload, variant: str, base: Row | None, new: Row | None, threshold: float
) -> Comparison:
    time_ratio = summary.speedup(base, new)  # the base's speed-up is the new run's slow-down
    if time_ratio is not None:
        verdict = verdict_of(time_ratio, threshold)
    elif new is not None and new.failed:
        verdict = FAILED
    else:
        verdict = NEW if new is not None and new.status == OK else MISSING
    lost = _lost_bars(base, new) if base and new else ()
    if lost and verdict not in (SLOWER, FAILED):
        verdict = MISSED_BAR
    return Comparison(workload, variant, verdict, base, new, time_ratio, lost)


def _lost_bars(base: Row, new: Row) -> tuple[str, ...]:
    """A stall is measured once and has no interval, so it counts only where it crosses its bar."""
    return tuple(
        f"{bar.name} went from {bar.cell(base)} to {bar.cell(new)}; the bar is {bar.goal}"
        for bar in SERVING_BARS
        if bar.is_met(base) and bar.is_met(new) is False
    )


def _change(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio.value - 1:+.1%} ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})"
