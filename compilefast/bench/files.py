"""Reading users' files, and writing ours and the standard streams."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

from compilefast.bench.errors import BadInput

MIB = 2**20


def read_text(path: Path, what: str, limit: int) -> str:
    """Text in UTF-8, or in the UTF-16 that Windows tools write, with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot read the {what} {path}: {error.strerror}") from error
    if len(data) > limit:
        raise BadInput(f"the {what} {path} is over the limit of {limit // MIB} MiB")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line} of the {what} {path} is not UTF-8; save the file as UTF-8") from error
    if "\0" in text:
        raise BadInput(f"the {what} {path} is not text; save it as UTF-8")
    return text


def write_atomically(path: Path, text: str) -> None:
    """No reader ever meets half of the file."""
    draft = path.parent / f".compilefast-{os.getpid()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="replace", newline="\n")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise BadInput(f"cannot write {path}: {error.strerror}") from error


def say(text: str, to_stderr: bool = False) -> None:
    """Print. A reader that has left, as `head` does, stops nothing and changes no exit status."""
    stream = sys.stderr if to_stderr else sys.stdout
    try:
        print(text.removesuffix("\n"), file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python's last flush fails too
        if not isinstance(error, BrokenPipeError):
            raise


def portable(text: str) -> str:
    """Only the last part of an absolute path: result files get published, and compared across machines."""
    return Path(text).name if os.path.isabs(text) else text
