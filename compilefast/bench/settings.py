"""What a run is to measure. Flags and suite keys have the same names, and pass the same checks."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from compilefast.bench.catalog import MODELS, TINY_SIZE, TINY_STEPS
from compilefast.bench.errors import BadInput, choose
from compilefast.bench.files import MIB, read_text
from compilefast.bench.results import SERVING, STEADY, Workload
from compilefast.bench.traffic import SOAK_MULTIPLE, SOAK_REQUESTS
from compilefast.bench.variants import Variant

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
SCHEDULERS = ("euler", "ddim", "pndm", "dpm++", "published")
CACHES = ("both", "cold", "shared")
KINDS = (STEADY, SERVING)
SERVING_MODELS = ("sd15", "sd21", "controlnet", "sdxl")
MIN_SIZE, MAX_SIZE = 64, 4096
MAX_BATCH = 64
MAX_STEPS = 999
MAX_ROUNDS = 1000
MAX_REQUESTS = 1000
MAX_TEXT_BYTES = MIB
MAX_PROMPT_CHARACTERS = 2000

PROMPTS = (
    "a lighthouse at dusk",
    "a red fox asleep in fresh snow",
    "an old tram on a steep street, watercolour",
    "a bowl of ramen, seen from above",
    "a glass greenhouse in the rain",
    "a chess board carved from ice",
    "terraced rice fields under morning fog",
    "a brass telescope on a wooden desk",
)


@dataclass(frozen=True)
class Settings:
    models: list[dict[str, Any]]  # each has "model", and perhaps "without" and keys of WORKLOAD_KEYS
    variants: list[Variant]
    rounds: int = 10
    caches: str = "both"
    requests: int = SOAK_REQUESTS
    prompts: list[str] = field(default_factory=lambda: list(PROMPTS))
    suite: str | None = None


def whole_number(value: object, low: int, high: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,12}\s*", value):
        value = int(value)
    if type(value) is not int or not low <= value <= high:
        raise BadInput(f"{value!r} is not valid; give a whole number from {low} to {high}")
    return value


def _size(value: object) -> tuple[int, int]:
    sides = re.split("[xX\N{MULTIPLICATION SIGN}]", value) if isinstance(value, str) else value
    if not isinstance(sides, list):
        sides = [sides]
    if len(sides) not in (1, 2):
        raise BadInput(f"{value!r} is not valid; give one side, or HEIGHTxWIDTH")
    height, width = (whole_number(side, MIN_SIZE, MAX_SIZE) for side in (sides[0], sides[-1]))
    if height % 8 or width % 8:
        raise BadInput(f"{value!r} is not valid; give multiples of 8 from {MIN_SIZE} to {MAX_SIZE}")
    return height, width


def _requests(value: object) -> int:
    count = whole_number(value, SOAK_MULTIPLE, MAX_REQUESTS)
    if count % SOAK_MULTIPLE:
        raise BadInput(f"{value!r} is not valid; give a multiple of {SOAK_MULTIPLE}, up to {MAX_REQUESTS}")
    return count


def _dtype(value: object) -> str:
    name = choose("dtype", value, [*DTYPES, *DTYPES.values()])
    return {long: short for short, long in DTYPES.items()}.get(name, name)


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise BadInput(f"{value!r} is not valid; give true or false")
    return value


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadInput(f"{value!r} is not valid; give some text, in quotes")
    return value.strip()


def _checkpoint(value: object) -> str:
    name = text(value)
    path = Path(name).expanduser()
    if path.is_dir() or (path.is_file() and path.suffix.lower() == ".safetensors"):
        return str(path)
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and path.suffix != ".safetensors":
        return name
    raise BadInput(
        f"{name!r} is no checkpoint; valid choices: a Hub id (owner/name), a folder or a .safetensors file"
    )


def _prompts(value: object) -> list[str]:
    """A list of prompts, or the name of a text file with one a line."""
    if isinstance(value, str):
        lines = read_text(Path(value).expanduser(), "prompt file", MAX_TEXT_BYTES).split("\n")
        value = [line for line in lines if line.strip()]
    if not isinstance(value, list) or not value:
        raise BadInput("there are none; give a text file with one prompt a line, or in a suite a list")
    prompts = [text(prompt) for prompt in value]
    if max(map(len, prompts)) > MAX_PROMPT_CHARACTERS:
        raise BadInput(f"one is over the limit of {MAX_PROMPT_CHARACTERS} characters")
    return prompts


Check = Callable[[Any], Any]

WORKLOAD_KEYS: dict[str, Check] = {
    "kind": partial(choose, "kind", choices=KINDS),
    "size": _size,
    "steps": partial(whole_number, low=1, high=MAX_STEPS),
    "batch": partial(whole_number, low=1, high=MAX_BATCH),
    "dtype": _dtype,
    "scheduler": partial(choose, "scheduler", choices=SCHEDULERS),
    "tiny": _boolean,
    "checkpoint": _checkpoint,
    "second_checkpoint": _checkpoint,
    "weights_note": text,
}
RUN_KEYS: dict[str, Check] = {
    "rounds": partial(whole_number, low=2, high=MAX_ROUNDS),
    "caches": partial(choose, "value", choices=CACHES),
    "prompts": _prompts,
    "requests": _requests,
}


def checked(values: dict[str, Any], checks: dict[str, Check]) -> dict[str, Any]:
    """Pass each value through the check of its key, and name the key in any error."""
    result = {}
    for spelled, value in values.items():
        key = choose("key", spelled, checks)
        if key in result:
            raise BadInput(f"{key} is given twice")
        try:
            result[key] = checks[key](value)
        except BadInput as error:
            raise BadInput(f"{key}: {error}") from error
    return result


def workload_of(entry: dict[str, Any], device: str) -> Workload:
    """Fill in what an entry of `Settings.models` leaves open, which depends on the device."""
    model, info = entry["model"], MODELS[entry["model"]]
    first, second = entry.get("checkpoint"), entry.get("second_checkpoint")
    has_second = model in ("controlnet", "sdxl-refiner")
    if second and not has_second:
        raise BadInput(f"second_checkpoint is not valid for {model}; valid models: controlnet, sdxl-refiner")
    if entry.get("tiny") and (first or second):
        raise BadInput("tiny models have random weights; give either tiny or a checkpoint")
    kind = entry.get("kind", STEADY)
    if kind == SERVING and model not in SERVING_MODELS:
        raise BadInput(f"kind: serving is not valid for {model}; valid models: {', '.join(SERVING_MODELS)}")

    trained = [bool(first) or model == "cifar10", *([bool(second)] if has_second else [])]
    tiny = entry.get("tiny", device == "cpu") and not any(trained)
    height, width = entry.get("size", (TINY_SIZE if tiny else info.size,) * 2)
    scheduler = entry.get("scheduler", "euler")
    if model == "cifar10":
        height, width, scheduler = info.size, info.size, "ddim"
    steps = entry.get("steps", TINY_STEPS if tiny else info.steps)
    if steps < info.min_steps:
        raise BadInput(f"steps: {steps} is not valid for {model}; give {info.min_steps} to {MAX_STEPS}")
    return Workload(
        model=model,
        height=height,
        width=width,
        steps=steps,
        batch=entry.get("batch", 1),
        dtype=entry.get("dtype", "fp16" if device == "cuda" else "fp32"),
        scheduler=scheduler,
        tiny=tiny,
        weights="trained" if all(trained) else "partly trained" if any(trained) else "random",
        checkpoint=first,
        second_checkpoint=second,
        kind=kind,
    )
