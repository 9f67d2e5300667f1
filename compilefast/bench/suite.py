"""Suite files, and how flags override them."""

import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from compilefast.bench import variants
from compilefast.bench.catalog import MODELS
from compilefast.bench.errors import BadInput, choose, spelling
from compilefast.bench.files import read_text
from compilefast.bench.results import SERVING
from compilefast.bench.settings import MAX_TEXT_BYTES, RUN_KEYS, WORKLOAD_KEYS, Check, Settings, checked, text
from compilefast.bench.variants import Variant

FORMAT_VERSION = 1
DEFAULT_MODELS = ("sd15", "sd21", "controlnet", "sdxl")
DEFAULT_VARIANTS = ("eager", "torch-compile", "inductor", "fused")
_PATH_KEYS = ("prompts", "checkpoint", "second-checkpoint")


def shipped() -> dict[str, Path]:
    """The suites of the repository's bench/suites/, which the package links to and a wheel copies."""
    return {path.stem: path for path in sorted((Path(__file__).parent / "suites").glob("*.toml"))}


def settings_of(suite: str | None, flags: dict[str, Any]) -> Settings:
    """`flags` holds suite keys, and wins over the suite."""
    path = _locate(suite) if suite is not None else None
    given = checked(flags, _KEYS)
    values = (read(path) if path else {}) | given

    def workload_keys(source: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in source.items() if key in WORKLOAD_KEYS}

    entries = values.get("models") or _models(list(DEFAULT_MODELS))
    if len({entry["model"] for entry in entries}) > 1 and {"checkpoint", "second_checkpoint"} & set(values):
        raise BadInput(
            f"a checkpoint belongs to one model; choose it with --models from: {', '.join(MODELS)}"
        )
    defined = values.get("define", {})
    chosen = [variants.find(name, defined) for name in values.get("variants", defined or DEFAULT_VARIANTS)]
    for name, count in Counter(variant.name for variant in chosen).items():
        if count > 1:
            raise BadInput(f"variants: {name!r} is given twice; to repeat one, define it again in a suite")
    models = [workload_keys(values) | entry | workload_keys(given) for entry in entries]
    for entry in models:
        if "without" in entry:
            entry["without"] = [variants.find(name, defined).name for name in entry["without"]]
    if "requests" in given and all(entry.get("kind") != SERVING for entry in models):
        raise BadInput("--requests goes with --suite serving, or --kind serving")
    return Settings(
        models=models,
        variants=chosen,
        suite=path.stem if path else None,
        **{key: values[key] for key in RUN_KEYS if key in values},
    )


def read(path: Path) -> dict[str, Any]:
    source = read_text(path, "suite file", MAX_TEXT_BYTES)
    try:
        values = checked(_beside(path.parent, tomllib.loads(source)), _KEYS)
        if not values:
            raise BadInput(f"it is empty; valid keys: {', '.join(_KEYS)}")
        return values
    except (ValueError, RecursionError) as error:
        raise BadInput(f"suite {path}: {error}") from error


def _locate(suite: str) -> Path:
    path = Path(suite).expanduser()
    if path.is_file() or path.suffix.lower() == ".toml":
        return path
    return shipped()[choose("suite", suite, shipped())]


def _beside(folder: Path, table: dict[str, Any]) -> dict[str, Any]:
    """Files that a suite names are looked for beside it first."""
    result = dict(table)
    for key, value in table.items():
        if spelling(key) in _PATH_KEYS and isinstance(value, str) and value and (folder / value).exists():
            result[key] = str(folder / value)
        elif spelling(key) == "models" and isinstance(value, list):
            result[key] = [_beside(folder, item) if isinstance(item, dict) else item for item in value]
    return result


def _names(value: object) -> list[Any]:
    """A list, in which names may also be separated by commas."""
    names: list[Any] = []
    for item in value if isinstance(value, list) else [value]:
        names += filter(None, map(str.strip, item.split(","))) if isinstance(item, str) else [item]
    if not names:
        raise BadInput("there are none; `python -m compilefast.bench list` shows the valid choices")
    return names


def _models(value: object) -> list[dict[str, Any]]:
    keys = WORKLOAD_KEYS | {"model": lambda name: choose("model", name, MODELS), "without": _names}
    entries = []
    for item in _names(value):
        entry = checked(item, keys) if isinstance(item, dict) else {"model": keys["model"](item)}
        if "model" not in entry:
            raise BadInput(f"a table needs the key model; valid choices: {', '.join(MODELS)}")
        entries.append(entry)
    return entries


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadInput(f"{value!r} is not valid; give a table")
    return value


def _definitions(value: object) -> dict[str, Variant]:
    tables = _table(value)
    for name in tables:
        if spelling(name) in variants.VARIANTS or not re.search(r"\w", name) or "," in name:
            raise BadInput(f"{name!r} is not valid; give a name with no comma that no built-in variant has")
    definitions = checked(tables, dict.fromkeys(tables, _definition))
    return {name.strip(): _variant(name.strip(), definition) for name, definition in definitions.items()}


def _definition(value: object) -> dict[str, Any]:
    keys: dict[str, Check] = {"function": variants.checked_function, "options": _table}
    definition = checked(_table(value), keys)
    if "function" not in definition:
        definition["options"] = _compile_options(definition.get("options", {}))
    return definition


def _variant(name: str, definition: dict[str, Any]) -> Variant:
    if "function" in definition:
        return Variant(name, **definition)
    return variants.compilefast_variant(name, definition["options"])


def _compile_options(options: dict[str, Any]) -> dict[str, Any]:
    from compilefast.options import parse_options  # imports torch, which other suites need not wait for

    spelled = {key.lower().replace("-", "_"): value for key, value in options.items()}
    try:
        parse_options(spelled)
    except (TypeError, ValueError) as error:
        raise BadInput(f"options: {error}") from error
    return spelled


def _format_version(value: object) -> int:
    if value != FORMAT_VERSION:
        raise BadInput(f"{value!r} is not valid; valid versions: {FORMAT_VERSION}")
    return FORMAT_VERSION


_KEYS: dict[str, Check] = {
    "format_version": _format_version,
    "description": text,
    "models": _models,
    "variants": _names,
    "define": _definitions,
    **WORKLOAD_KEYS,
    **RUN_KEYS,
}
