"""Reading users' files, and writing ours so that no reader ever meets half of one."""

import codecs
import os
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
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line} of the {what} {path} is not UTF-8; save the file as UTF-8") from error
    if "\0" in text:
        raise BadInput(f"the {what} {path} is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise BadInput(f"cannot write {path}: {error.strerror}") from error


def portable(text: str) -> str:
    """Only the last part of an absolute path: result files get published, and compared across machines."""
    return Path(text).name if os.path.isabs(text) else text
