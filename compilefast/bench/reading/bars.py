"""The bars that compilefast holds itself to, judged from one run."""

from collections.abc import Callable
from dataclasses import dataclass

from compilefast.bench.reading import summary
from compilefast.bench.reading.render import Table
from compilefast.bench.reading.summary import Rows
from compilefast.bench.reading.tables import weights_of
from compilefast.bench.results import Run
from compilefast.bench.variants import EAGER, STOCK

FUSED = "fused"
Measure = Callable[[Rows], float | None]


@dataclass(frozen=True)
class Bar:
    name: str
    measure: Measure
    limit: float
    spec: str  # for str.format
    at_least: bool = False

    def cell(self, rows: Rows) -> str:
        value = self.measure(rows)
        if value is None:
            return "not measured"
        met = value >= self.limit if self.at_least else value <= self.limit
        return self.spec.format(value) + ("" if met else " (missed)")


def _over_stock(variant: str, metric: str) -> Measure:
    return lambda rows: getattr(summary.speedup(rows.get(variant), rows.get(STOCK), metric), "value", None)


def _first_image(state: str) -> Measure:
    return lambda rows: rows[FUSED].first_image_s.get(state) if FUSED in rows else None


def _error(rows: Rows) -> float | None:
    return summary.error_over_eagers(rows[FUSED]) if FUSED in rows else None


def _memory(rows: Rows) -> float | None:
    fused, eager = (rows[name].peak_memory_bytes if name in rows else None for name in (FUSED, EAGER))
    return fused / eager if fused and eager else None


def _fallbacks(rows: Rows) -> float | None:
    return sum(rows[FUSED].fallbacks.values()) if FUSED in rows and rows[FUSED].samples else None


BARS = (
    Bar("fused over stock, it/s", _over_stock(FUSED, "step_ms"), 1.10, "{:.2f}x", at_least=True),
    Bar("fused over stock, wall clock", _over_stock(FUSED, "wall_ms"), 1.10, "{:.2f}x", at_least=True),
    Bar(
        "inductor over stock, wall clock", _over_stock("inductor", "wall_ms"), 0.98, "{:.2f}x", at_least=True
    ),
    Bar("fused, first image with empty caches", _first_image("cold"), 30, "{:.1f} s"),
    Bar("fused, first image in a second process", _first_image("warm"), 8, "{:.1f} s"),
    Bar("fused, error against fp32 over eager's own", _error, 2, "{:.2f}x"),
    Bar("fused, peak memory over eager's", _memory, 1.25, "{:.2f}x"),
    Bar("fused, fallbacks", _fallbacks, 0, "{:.0f}"),
)


def bar_table(run: Run) -> Table:
    groups = summary.by_workload(run)
    lines = [
        [bar.name, f"{'at least' if bar.at_least else 'at most'} {bar.spec.format(bar.limit)}"]
        + [bar.cell(rows) for rows in groups.values()]
        for bar in BARS
    ]
    header = ["figure", "bar", *(summary.label_of(workload, run) for workload in groups)]
    return Table(f"Bars on {run.environment.hardware}, {weights_of(run.rows)}", header, lines, text_columns=2)
