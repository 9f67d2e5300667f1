"""The prompts of a run: built in, listed in a suite, or from a file."""

import csv
import io
import json
import re
from pathlib import Path

import msgspec

from compilefast.bench.errors import BadInput
from compilefast.bench.files import MIB, read_text

MAX_CHARACTERS = 2000
BUILT_IN = (
    "a lighthouse at dusk",
    "a red fox asleep in fresh snow",
    "an old tram on a steep street, watercolour",
    "a bowl of ramen, seen from above",
    "a glass greenhouse in the rain",
    "a chess board carved from ice",
    "terraced rice fields under morning fog",
    "a brass telescope on a wooden desk",
)
_FORMS = "give a text file with one prompt a line, a JSON list of texts, or a CSV with a column named prompt"
# A prompt may begin with a bracket too, as in "[cat|dog] on a sofa", but not with a quote after it.
_JSON_START = re.compile(r"""\s*(\[\s*\{?|\{)\s*["']|\s*[\[{]\s*[\]}]?\s*$""", re.MULTILINE)


def checked(value: object) -> list[str]:
    """A list of prompts, or the name of a file."""
    try:
        listed = _read(Path(value).expanduser()) if isinstance(value, str) else value
        prompts = [prompt.strip() for prompt in msgspec.convert(listed, list[str]) if prompt.strip()]
    except (msgspec.ValidationError, json.JSONDecodeError, csv.Error, RuntimeError) as error:
        raise BadInput(f"{error}; {_FORMS}") from error
    if not prompts:
        raise BadInput(f"there are none; {_FORMS}")
    if max(map(len, prompts)) > MAX_CHARACTERS:
        raise BadInput(f"one is over the limit of {MAX_CHARACTERS} characters")
    return prompts


def _read(path: Path) -> object:
    text, ending = read_text(path, "prompt file", MIB), path.suffix.lower()
    if ending in (".json", ".jsonl") or _JSON_START.match(text):
        return json.loads(text)
    if ending in (".csv", ".tsv"):
        return _from_table(path, text)
    if ending in (".yaml", ".yml", ".toml", ".xml", ".html", ".rtf"):
        raise BadInput(f"{path} is not plain text; {_FORMS}")
    return text.split("\n")


def _from_table(path: Path, text: str) -> list[str]:
    """The column named prompt, whichever separator the spreadsheet chose, or the lines of a plain list."""
    tables = [
        [row for row in csv.reader(io.StringIO(text), delimiter=separator) if "".join(row).strip()]
        for separator in ",;\t"
    ]
    even = [rows for rows in tables if len(set(map(len, rows))) == 1]
    for header, *rows in even:
        if "prompt" in (names := [name.strip().casefold() for name in header]):
            return [row[names.index("prompt")] for row in rows]
    has_header = any(cell.strip().casefold() == "prompt" for rows in tables for row in rows for cell in row)
    if has_header or not even or any(len(rows[0]) > 1 for rows in even):
        raise BadInput(f"{path} has no column named prompt in its first line, or has uneven rows; {_FORMS}")
    return [cell for (cell,) in even[0]]
