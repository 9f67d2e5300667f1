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
    for heading in ("component", "calls", "rewrites", "fallbacks"):
        table.add_column(heading, overflow="fold")
    for report in reports:
        stats = report.stats
        calls = (
            f"{stats.fast_calls} of {stats.calls} fast\n{stats.compiles} compiles\n{stats.captures} captures"
        )
        cells = (
            f"{report.name}\n({report.engine})",
            calls,
            _listed(stats.rewrites),
            _listed(stats.fallbacks),
        )
        table.add_row(*map(Text, cells))  # as text, since a reason may quote the user's names
    return table


def _listed(counts: dict[str, int]) -> str:
    return "\n".join(f"{name}: {count}" for name, count in counts.items()) or "none"
