"""The table that `explain` returns."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from compilefast.counters import ComponentReport


class _PrintableTable(Table):
    """Shows its rows under the built-in `print` and at the prompt, too."""

    def __repr__(self) -> str:
        console = Console(color_system=None)
        with console.capture() as captured:
            console.print(self)
        return captured.get()


def explanation_table(reports: list[ComponentReport]) -> Table:
    table = _PrintableTable(show_lines=True, caption=None if reports else "Nothing here is compiled.")
    for heading in ("component", "calls", "rewrites", "recordings", "fallbacks and notes"):
        table.add_column(heading, overflow="fold")
    for report in reports:
        stats = report.stats
        calls = (
            f"{stats.fast_calls} of {stats.calls} fast\n{stats.compiles} compiles\n{stats.captures} captures"
        )
        cells = (
            f"{report.name}\n({report.engine})",
            calls,
            _lines(*_counted(stats.rewrites)),
            _lines(*(f"{seconds:.2f} s: {cause}" for cause, seconds in report.recordings)),
            _lines(*_counted(stats.fallbacks), *report.notes),
        )
        table.add_row(*map(Text, cells))  # as text, since a reason may quote the user's names
    return table


def _counted(counts: dict[str, int]) -> list[str]:
    return [f"{name}: {count}" if count else name for name, count in counts.items()]


def _lines(*lines: str) -> str:
    return "\n".join(lines) or "none"
