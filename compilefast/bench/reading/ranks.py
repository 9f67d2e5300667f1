"""The tables of rows that ran on several ranks, and the projection from those that rehearsed one."""

from statistics import geometric_mean
from typing import NamedTuple

from compilefast.bench.models.catalog import DENOISERS
from compilefast.bench.reading import summary
from compilefast.bench.reading.render import Table, number
from compilefast.bench.reading.summary import Rows
from compilefast.bench.reading.tables import weights_of
from compilefast.bench.results import OK, REHEARSED, Exchanges, Row, Run
from compilefast.bench.variants import FUSED


class Link(NamedTuple):
    latency_us: float  # of one exchange
    gb_per_s: float  # out of one card

    def ms(self, count: float, sent_bytes: float) -> float:
        return count * self.latency_us / 1e3 + sent_bytes / self.gb_per_s / 1e6


LINKS = {"NVLink": Link(10, 300), "PCIe": Link(25, 25)}


def report(run: Run) -> list[Table]:
    return result_tables(run) + projection_tables(run)


def result_tables(run: Run) -> list[Table]:
    """One, or none if no row was started by torchrun."""
    lines, shown = [], []
    for workload, rows in summary.by_workload(run).items():
        for row in rows.values():
            if row.ranks > 1 and not row.is_rehearsal:
                shown.append(row)
                figures = [
                    number(summary.error_over_eagers(row), ".2f", "x"),
                    number(row.psnr_db, ".1f"),
                    str(summary.speedup(row, rows.get(FUSED)) or "-"),
                ]
                label = summary.with_size(summary.label_of(workload, run), workload)
                lines.append([label, row.variant, row.status, *_split_cells(row), *figures])
    header = ["model", "variant", "status", *_SPLIT_HEADER, "error over eager's own", "PSNR dB vs eager"]
    notes = list(dict.fromkeys(f"{row.variant}: {summary.outcome(row)}" for row in shown if row.cause))
    title = f"Several ranks on {run.environment.hardware}, {weights_of(shown)}"
    return [Table(title, [*header, "whole image over one GPU (95%)"], lines, notes, 4)] if lines else []


def projection_tables(run: Run) -> list[Table]:
    """One, or none if no row was rehearsed."""
    lines, shown = [], []
    for workload, rows in summary.by_workload(run).items():
        whole = _step_ms(rows.get(FUSED), OK)
        for row in rows.values():
            if (share := _step_ms(row, REHEARSED)) is None or not _of_denoisers(row):
                continue
            shown.append(row)
            measured = number(whole, ".1f"), f"{share:.1f}", number(share_of_step(row, rows), ".2f")
            steps = (share + link.ms(*per_step(row)) for link in LINKS.values())
            projected = (f"{ms:.1f}" + (f" ({whole / ms:.2f}x)" if whole else "") for ms in steps)
            label = summary.with_size(summary.label_of(workload, run), workload)
            lines.append([label, row.variant, *_split_cells(row), *measured, *projected])
    header = ["model", "variant", *_SPLIT_HEADER, "whole step ms", "rank 0's share ms", "share over whole"]
    header += [f"projected step ms, {name}" for name in LINKS]
    assumed = (f"{name} {link.latency_us:g} µs and {link.gb_per_s:g} GB/s" for name, link in LINKS.items())
    links = "; ".join(assumed)
    notes = [
        "This is a projection: no two GPUs worked together. Rank 0's share was timed alone, receiving zeros.",
        "A step is the mean of those after the first, which also does the work that is done once an image.",
        f"Each exchange is added to it, with no overlap, at an assumed latency and bandwidth: {links}.",
        "It leaves out the broadcast of a call's inputs, the hosts' messages, and waiting for a slower rank.",
    ]
    title = f"Projection of a step on several GPUs, from one {run.environment.hardware}, {weights_of(shown)}"
    return [Table(title, header, lines, notes, text_columns=3)] if lines else []


def share_of_step(row: Row | None, rows: Rows) -> float | None:
    """A rehearsed step over the fused engine's whole one."""
    share, whole = _step_ms(row, REHEARSED), _step_ms(rows.get(FUSED), OK)
    return share / whole if share and whole else None


def per_step(row: Row) -> tuple[float, float]:
    """Rank 0's exchanges and the bytes that it sends. A step may call several models, or one twice."""
    parts, steps = _of_denoisers(row), row.samples[-1].unet_calls if row.samples else 1
    count = sum(part.calls * part.count for part in parts)
    return count / steps, sum(part.calls * part.bytes_out for part in parts) / steps


_SPLIT_HEADER = ["split", "ranks", "exchanges a step", "MiB sent a step"]


def _split_cells(row: Row) -> list[str]:
    if not (splits := dict.fromkeys(part.split for part in _of_denoisers(row))):
        return ["-", str(row.ranks), "-", "-"]
    count, sent_bytes = per_step(row)
    return ["; ".join(splits), str(row.ranks), f"{count:.0f}", f"{sent_bytes / 2**20:.2f}"]


def _of_denoisers(row: Row) -> list[Exchanges]:
    return [part for name, part in row.exchanges.items() if name in (*DENOISERS, "controlnet")]


def _step_ms(row: Row | None, status: str) -> float | None:
    return (
        geometric_mean(each.later_step_ms for each in row.samples) if row and row.status == status else None
    )
