"""Suite files, and how flags override them."""

import argparse
import os
import re
import tomllib
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from compilefast.bench import variants
from compilefast.bench.errors import BadInput, choose, spelling
from compilefast.bench.files import MIB, read_text
from compilefast.bench.models import checkpoints
from compilefast.bench.models.catalog import MODELS
from compilefast.bench.reading.render import Table, emit
from compilefast.bench.results import SERVING
from compilefast.bench.running import settings, splits
from compilefast.bench.running.settings import RANK_KEYS, RUN_KEYS, WORKLOAD_KEYS, Settings, checked
from compilefast.bench.variants import FUSED, Variant

FORMAT_VERSION = 1
DEFAULT_MODELS = ("sd15", "sd21", "controlnet", "sdxl")
DEFAULT_VARIANTS = ("eager", "torch-compile", "inductor", "fused")
_PATH_KEYS = ("prompts", "checkpoint", "second-checkpoint")
# tomllib's time and memory grow with the square of the number of a key's parts.
_MAX_KEY_PARTS = 64
_DEEP_KEY = re.compile(
    rf"""(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{_MAX_KEY_PARTS}}}""",
    re.MULTILINE,
)


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "suites").glob("*.toml"))}


def list_choices(_arguments: argparse.Namespace) -> int:
    models = [
        [name, info.description, "{}x{}".format(*info.sides), str(info.steps)]
        for name, info in MODELS.items()
    ]
    known = [[name, variant.description] for name, variant in variants.VARIANTS.items()]
    known.append(["package.module:function", "your own: it takes the pipeline, and changes or returns it"])
    suites = [
        [name, tomllib.loads(path.read_text("utf-8"))["description"]] for name, path in shipped().items()
    ]
    emit(
        [
            Table("Models", ["model", "what", "size", "steps"], models, text_columns=2),
            Table("Variants", ["variant", "what"], known, text_columns=2),
            Table("Set-ups", ["set-up", "what"], [*map(list, variants.SETUPS.items())], text_columns=2),
            Table("Suites", ["suite", "what"], suites, text_columns=2),
        ]
    )
    return 0


def settings_of(suite: str | None, flags: dict[str, Any]) -> Settings:
    """`flags` holds suite keys, and wins over the suite."""
    path = _locate(suite) if suite is not None else None
    given = checked(flags, _CHECKS)
    values = (_read(path) if path else {}) | given
    defined = values.get("define", {})

    def variant_names(names: list[Any]) -> list[str]:
        return [variants.find(name, defined).name for name in names]

    def workload_keys(source: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in source.items() if key in WORKLOAD_KEYS}

    models = [workload_keys(values) | entry | workload_keys(given) for entry in _entries(values, given)]
    for entry in models:
        if "without" in entry:
            entry["without"] = variant_names(entry["without"])
    serves = any(entry.get("kind") == SERVING for entry in models)
    if "requests" in given and not serves:
        raise BadInput("--requests goes with --suite serving, or --kind serving")

    lossy = variant_names(values.get("lossy", []))
    added = _split_variants(values)
    usual = defined or ([FUSED] if added else DEFAULT_VARIANTS)
    chosen = [variants.find(name, defined) for name in values.get("variants", usual)] + added
    for name, count in Counter(variant.name for variant in chosen).items():
        if count > 1:
            raise BadInput(f"variants: {name!r} is given twice; to repeat one, define it again in a suite")
    return Settings(
        models=models,
        variants=[replace(variant, lossy=True) if variant.name in lossy else variant for variant in chosen],
        suite=path.stem if path else None,
        **{key: values[key] for key in RUN_KEYS if key in values},
    )


def _split_variants(values: dict[str, Any]) -> list[Variant]:
    """The one that `ranks`, `split` and `rehearsal` add, if they are given outside a definition."""
    if not (keys := {key: values[key] for key in RANK_KEYS if values.get(key)}):
        return []
    variant = _with_valid_options(splits.on_ranks(variants.VARIANTS[FUSED], **keys))
    return [replace(variant, name=splits.name_of(variant))]


def _entries(values: dict[str, Any], given: dict[str, Any]) -> list[dict[str, Any]]:
    """A checkpoint chooses its own model, unless one is named beside it."""
    entries = values.get("models", [])
    if "checkpoint" in values and "models" not in (given if "checkpoint" in given else values):
        fitting = checkpoints.models_for(values["checkpoint"])
        default = {"model": fitting[0] if fitting[0] in MODELS else "sdxl"}
        entries = [entry for entry in entries if entry["model"] in fitting] or [default]
    entries = entries or [{"model": model} for model in DEFAULT_MODELS]
    if len({entry["model"] for entry in entries}) > 1 and {"checkpoint", "second_checkpoint"} & set(values):
        raise BadInput(f"a checkpoint belongs to one model; give --models one of: {', '.join(MODELS)}")
    return entries


def _locate(suite: str) -> Path:
    path = Path(os.path.expanduser(suite))
    if os.path.isfile(path) or path.suffix.lower() == ".toml":
        return path
    return shipped()[choose("suite", suite, shipped())]


def _read(path: Path) -> dict[str, Any]:
    source = read_text(path, "suite file", MIB)
    try:
        if _DEEP_KEY.search(source):
            raise BadInput(f"a key has over {_MAX_KEY_PARTS} parts")
        if not (values := checked(_beside(path.parent, tomllib.loads(source)), _CHECKS)):
            raise BadInput(f"it is empty; valid keys: {', '.join(_CHECKS)}")
        return values
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"suite {path}: {error}{_odd_character(source, str(error))}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"suite {path}: {error}") from error


def _odd_character(source: str, message: str) -> str:
    """Text that was pasted from a page has spaces, dashes and quotes that only look like TOML's."""
    place = re.search(r"at line (\d+), column (\d+)", message)
    lines = source.split("\n")
    number, column = map(int, place.groups()) if place else (len(source.rstrip().split("\n")), 1)
    line = lines[number - 1]
    for character in line[column - 1 :] + line[: column - 1]:
        if not character.isascii() and (not character.isalnum() or line.startswith(character, column - 1)):
            name = unicodedata.name(character, "character")
            return f"; line {number} has a {name} (U+{ord(character):04X}): type it again in plain ASCII"
    return ""


def _beside(folder: Path, table: dict[str, Any]) -> dict[str, Any]:
    """Files that a suite names are looked for beside it first."""
    result = dict(table)
    for key, value in table.items():
        is_path = spelling(key) in _PATH_KEYS and isinstance(value, str)
        if is_path and value and os.path.exists(folder / value):
            result[key] = str(folder / value)
        elif spelling(key) == "models" and isinstance(value, list):
            result[key] = [_beside(folder, item) if isinstance(item, dict) else item for item in value]
    return result


def _definitions(value: object) -> dict[str, Variant]:
    tables = settings.table(value)
    for name in tables:
        if spelling(name) in variants.VARIANTS or not re.fullmatch(r"(?=.*\w)[^,]{1,200}", name):
            wanted = "a name of up to 200 characters, with no comma, that no built-in variant has"
            raise BadInput(f"{name!r:.80} is not valid; give {wanted}")
    defined = checked(tables, dict.fromkeys(tables, _definition))
    return {name.strip(): replace(variant, name=name.strip()) for name, variant in defined.items()}


def _definition(value: object) -> Variant:
    keys = {"function": variants.checked_function, "options": settings.table, "lossy": settings.boolean}
    keys |= {"memory_limit": settings.peak_multiple, **settings.checks_of(RANK_KEYS)}
    definition = checked(settings.table(value), keys)
    on_ranks = {key: definition.pop(key) for key in RANK_KEYS if key in definition}
    if "function" in definition:
        return splits.on_ranks(Variant("", **definition), **on_ranks)
    options = {key.lower().replace("-", "_"): item for key, item in definition.pop("options", {}).items()}
    if "parallel" in options:
        raise BadInput("options: parallel needs ranks to be started; give the keys split and ranks instead")
    variant = replace(variants.compilefast_variant("", options), **definition)
    return _with_valid_options(splits.on_ranks(variant, **on_ranks))


def _with_valid_options(variant: Variant) -> Variant:
    from compilefast.options import parse_options  # imports torch, which other suites need not wait for

    try:
        parse_options(variants.compile_options(variant.options))
    except (TypeError, ValueError) as error:
        raise BadInput(f"options: {error}") from error
    return variant


_CHECKS = {
    "format_version": settings.typed(float, "one of the valid versions: 1", ge=1, le=FORMAT_VERSION),
    "description": settings.text,
    "define": _definitions,
    **settings.checks_of(settings.KEYS),
}
