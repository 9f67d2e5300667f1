"""One kind of table, shown in the terminal, as Markdown or as HTML. Every cell is plain text."""

import html
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import rich.box
import rich.console
import rich.table
from rich.text import Text

_PIPED_WIDTH = 250  # a file has no edge to wrap at
_ROOMY_WIDTH = 150
_UNBROKEN_WIDTH = 22
_STYLE = (
    "body{font-family:sans-serif;margin:2em}table{border-collapse:collapse}"
    "th,td{padding:.2em .7em;border-bottom:1px solid #ccc;text-align:right}.text{text-align:left}"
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


def show(tables: Iterable[Table]) -> None:
    console = rich.console.Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    for table in tables:
        grid = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for index, name in enumerate(table.header):
            side: rich.console.JustifyMethod = "left" if index < table.text_columns else "right"
            # In a narrow terminal headers wrap first, and only long cells after them.
            widest = max((len(row[index]) for row in table.rows), default=0)
            least = max(min(widest, _UNBROKEN_WIDTH), *map(len, name.split()))
            width = least if console.width < _ROOMY_WIDTH and widest <= _UNBROKEN_WIDTH else None
            grid.add_column(Text(name), justify=side, overflow="fold", width=width)
        for row in table.rows:
            grid.add_row(*(Text(one_line(cell)) for cell in row))
        console.print(Text(one_line(table.title), style="bold"))
        console.print(grid)
        for note in table.notes:
            console.print(Text(one_line(note)), soft_wrap=True)
        console.print()


def as_markdown(tables: Iterable[Table]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = []
    for table in tables:
        rule = ("---" if index < table.text_columns else "--:" for index in range(len(table.header)))
        header, *rows = (line(map(markdown_text, cells)) for cells in (table.header, *table.rows))
        blocks += [f"**{markdown_text(table.title)}**", "\n".join([header, line(rule), *rows])]
        if table.notes:
            blocks.append("\n".join(f"- {markdown_text(note)}" for note in table.notes))
    return "\n\n".join(blocks) + "\n"


def as_html(tables: Iterable[Table]) -> str:
    def line(tag: str, cells: list[str], text_columns: int) -> str:
        opening = [
            f'<{tag} class="text">' if index < text_columns else f"<{tag}>" for index in range(len(cells))
        ]
        return (
            f"<tr>{''.join(f'{o}{html.escape(c)}</{tag}>' for o, c in zip(opening, cells, strict=True))}</tr>"
        )

    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>compilefast benchmark</title>'
    ]
    parts.append(f"<style>{_STYLE}</style>")
    for table in tables:
        parts += [
            f"<h3>{html.escape(table.title)}</h3>",
            "<table>",
            line("th", table.header, table.text_columns),
        ]
        parts += [line("td", row, table.text_columns) for row in table.rows]
        parts += ["</table>", *(f"<p>{html.escape(note)}</p>" for note in table.notes)]
    return "\n".join([*parts, "</html>\n"])


TEXT_FORMATS: dict[str, Callable[[Iterable[Table]], str]] = {"markdown": as_markdown, "html": as_html}


def emit(tables: Iterable[Table], format_name: str) -> None:
    if format_name == "table":
        show(tables)
    else:
        print(TEXT_FORMATS[format_name](tables), end="")


def markdown_text(text: str) -> str:
    marked = re.sub(r"([\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=.))", r"\\\1", one_line(text))
    return html.escape(marked, quote=False)


def one_line(text: str) -> str:
    """Line breaks would end a table's row, and other control characters could steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text).strip()
