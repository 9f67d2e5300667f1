"""One kind of table, shown in the terminal, as Markdown or as HTML. Every cell is plain text."""

import html
import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import rich.box
import rich.console
import rich.table
from markdown_it import MarkdownIt
from rich.text import Text

from compilefast.bench.files import say

_PIPED_WIDTH = 1000  # a file has no edge to wrap at
_ROOMY_WIDTH = 150
_UNBROKEN_WIDTH = 22
_STYLE = (
    "body{font-family:sans-serif;margin:2em}table{border-collapse:collapse}"
    "th,td{padding:.2em .7em;border-bottom:1px solid #ccc;text-align:left}"
)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1  # these first ones are aligned left, and the figures after them right


def number(value: float | None, spec: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{spec}}{unit}"


def emit(tables: Iterable[Table], format_name: str = "table") -> None:
    say({"table": as_text, "markdown": as_markdown, "html": as_html}[format_name](tables))


def add_to_step_summary(table: Table) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8", errors="replace") as step_summary:
            step_summary.write("\n" + as_markdown([table]))


def as_text(tables: Iterable[Table]) -> str:
    terminal = rich.console.Console()
    width = terminal.width if terminal.is_terminal else _PIPED_WIDTH
    # It writes to memory, as rich would answer a closed pipe with exit status 1.
    console = rich.console.Console(
        file=(text := io.StringIO()), width=width, force_terminal=terminal.is_terminal
    )
    for table in tables:
        grid = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for index, name in enumerate(table.header):
            side: rich.console.JustifyMethod = "left" if index < table.text_columns else "right"
            # In a narrow terminal headers wrap first, and only long cells after them.
            widest = max((len(row[index]) for row in table.rows), default=0)
            least = max([min(widest, _UNBROKEN_WIDTH), *map(len, name.split())])
            fixed = least if console.width < _ROOMY_WIDTH and widest <= _UNBROKEN_WIDTH else None
            grid.add_column(Text(one_line(name)), justify=side, overflow="fold", width=fixed)
        for row in table.rows:
            grid.add_row(*(Text(one_line(cell)) for cell in row))
        console.print(Text(one_line(table.title), style="bold"), soft_wrap=True)
        console.print(grid)
        for note in table.notes:
            console.print(Text(one_line(note)), soft_wrap=True)
        console.print()
    return text.getvalue()


def as_markdown(tables: Iterable[Table]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = []
    for table in tables:
        rule = ("---" if index < table.text_columns else "--:" for index in range(len(table.header)))
        header, *rows = (line(map(markdown_text, cells)) for cells in (table.header, *table.rows))
        blocks += [f"**{markdown_text(table.title)}**", "\n".join([header, line(rule), *rows])]
        if table.notes:
            # Within a list item, these would begin a heading or another list.
            items = (
                re.sub(r"^(?=[#+-])|^\d+(?=[.)] )", r"\g<0>\\", markdown_text(note)) for note in table.notes
            )
            blocks.append("\n".join(f"- {item}" for item in items))
    return "\n\n".join(blocks) + "\n"


def as_html(tables: Iterable[Table]) -> str:
    body = MarkdownIt().enable("table").render(as_markdown(tables))
    head = f'<meta charset="utf-8">\n<title>compilefast benchmark</title>\n<style>{_STYLE}</style>'
    return f'<!doctype html>\n<html lang="en">\n{head}\n{body}</html>\n'


def markdown_text(text: str) -> str:
    marked = re.sub(r"([\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))
    return html.escape(marked, quote=False)


def one_line(text: str) -> str:
    """Line breaks would end a table's row, and other control characters could steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text).strip()
