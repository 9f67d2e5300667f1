"""What a run is to measure. Flags and suite keys have the same names, and pass the same checks."""

import argparse
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from compilefast.bench.errors import BadInput, choose
from compilefast.bench.models import catalog
from compilefast.bench.models.catalog import DTYPES, MODELS, OWN, SCHEDULERS, TRANSFORMERS
from compilefast.bench.results import SERVING, STEADY, Workload
from compilefast.bench.running import prompts, splits
from compilefast.bench.traffic import ENDURANCE_MULTIPLE, ENDURANCE_REQUESTS
from compilefast.bench.variants import SETUPS, VARIANTS, Variant, checked_setup

SERVING_MODELS = ("sd15", "sd21", "controlnet", "sdxl", "sdxl-ip-adapter", "sdxl-union", *TRANSFORMERS)
MAX_STEPS = 999

Check = Callable[[Any], Any]


@dataclass(frozen=True)
class Settings:
    models: list[dict[str, Any]]  # each has "model", and perhaps "without" and keys of WORKLOAD_KEYS
    variants: list[Variant]
    rounds: int = 10
    caches: str = "both"
    requests: int = ENDURANCE_REQUESTS
    prompts: list[str] = field(default_factory=lambda: list(prompts.BUILT_IN))
    breakdown: bool = True
    start_alone: bool = False
    suite: str | None = None


@dataclass(frozen=True)
class Key:
    check: Check
    help: str
    flag: dict[str, Any] = field(default_factory=dict)  # for argparse


def typed(kind: Any, wanted: str, **limits: Any) -> Check:
    """Numbers may come as text, as they do from flags."""

    def check(value: Any) -> Any:
        bare = value.strip() if isinstance(value, str) else value
        if kind is int and isinstance(bare, str) and re.fullmatch(r"\d{1,12}", bare):
            bare = int(bare)
        try:
            return msgspec.convert(bare, Annotated[kind, msgspec.Meta(**limits)], strict=kind is not float)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise BadInput(f"{value!r:.80} is not valid; give {wanted}") from error

    return check


def _whole(low: int, high: int, step: int = 1) -> Check:
    wanted = f"a multiple of {step}" if step > 1 else "a whole number"
    return typed(int, f"{wanted} from {low} to {high}", ge=low, le=high, multiple_of=step)


def _one_of(what: str, choices: Iterable[str]) -> Check:
    return lambda value: choose(what, value, choices)


text = typed(str, "some text, in quotes", min_length=1)
boolean = typed(bool, "true or false")
peak_multiple = typed(float, "a multiple of eager's peak, from 0.1 to 10", ge=0.1, le=10)
table = typed(dict[str, Any], "a table")


def names(value: object) -> list[Any]:
    """A list, in which names may also be separated by commas."""
    found: list[Any] = []
    for item in value if isinstance(value, list) else [value]:
        found += filter(None, map(str.strip, item.split(","))) if isinstance(item, str) else [item]
    if not found:
        raise BadInput("there are none; `python -m compilefast.bench list` shows the valid choices")
    return found


def _models(value: object) -> list[dict[str, Any]]:
    keys = checks_of(WORKLOAD_KEYS) | {"model": _one_of("model", MODELS), "without": names}
    entries = [
        checked(item, keys) if isinstance(item, dict) else {"model": keys["model"](item)}
        for item in names(value)
    ]
    if not all("model" in entry for entry in entries):
        raise BadInput(f"a table needs the key model; valid choices: {', '.join(MODELS)}")
    return entries


def _size(value: object) -> tuple[int, int]:
    sides = re.split("[xX\N{MULTIPLICATION SIGN}]", value) if isinstance(value, str) else value
    sides = sides if isinstance(sides, list) else [sides]
    if len(sides) not in (1, 2):
        raise BadInput(f"{value!r} is not valid; give one side, or HEIGHTxWIDTH")
    side = typed(int, "multiples of 8 from 64 to 4096", ge=64, le=4096, multiple_of=8)
    return side(sides[0]), side(sides[-1])


def _dtype(value: object) -> str:
    name = choose("dtype", value, [*DTYPES, *DTYPES.values()])
    return {long: short for short, long in DTYPES.items()}.get(name, name)


def _checkpoint(value: object) -> str:
    name = text(value)
    path, is_single = os.path.normpath(os.path.expanduser(name)), name.lower().endswith(".safetensors")
    if os.path.isdir(path) or (os.path.isfile(path) and is_single):
        return path
    if not os.path.exists(path) and re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name) and not is_single:
        return name
    raise BadInput(
        f"{name!r} is no checkpoint; valid choices: a Hub id (owner/name), a folder or a .safetensors file"
    )


_SWITCH = {"action": argparse.BooleanOptionalAction}
_SEVERAL = {"nargs": "+", "action": "extend", "metavar": "NAME"}
WORKLOAD_KEYS = {
    "kind": Key(_one_of("kind", (STEADY, SERVING)), "steady (default), or serving: sizes and LoRAs change"),
    "setup": Key(checked_setup, f"applied before every variant: {', '.join(SETUPS)}, or module:function"),
    "size": Key(_size, "one side, or HEIGHTxWIDTH"),
    "steps": Key(_whole(1, MAX_STEPS), "default: the model's"),
    "batch": Key(_whole(1, 64), "images per call"),
    "dtype": Key(
        _dtype, f"{', '.join(DTYPES)} (default: fp16; bf16 for transformers and {OWN}; fp32 on the CPU)"
    ),
    "scheduler": Key(_one_of("scheduler", SCHEDULERS), f"{', '.join(SCHEDULERS)} (default: euler)"),
    "tiny": Key(boolean, "tiny models (default: only on the CPU)", _SWITCH),
    "checkpoint": Key(_checkpoint, "trained weights: a Hub id, a folder or a .safetensors file"),
    "second_checkpoint": Key(_checkpoint, "the same for the ControlNet or the refiner"),
    "weights_note": Key(text, "a remark on the weights, which tables show"),
    "memory_limit": Key(
        peak_multiple, "cap the GPU memory of all but eager at this multiple of eager's peak"
    ),
}
RUN_KEYS = {
    "rounds": Key(_whole(2, 1000), "timed images per row (default: 10)"),
    "caches": Key(_one_of("value", ("both", "cold", "shared")), "both (default), cold, or shared: your own"),
    "prompts": Key(prompts.checked, "a text file with one prompt a line, a JSON list or a CSV"),
    "requests": Key(_whole(0, 1000, ENDURANCE_MULTIPLE), "in a serving row's endurance test (default: 200)"),
    "breakdown": Key(boolean, "sort the fused rows' GPU time by kind of kernel (default: on)", _SWITCH),
    "start_alone": Key(boolean, "make each first image while no other worker is busy", _SWITCH),
}
RANK_KEYS = {
    "ranks": Key(_whole(2, splits.MAX_RANKS), "add a variant: fused on so many ranks, started by torchrun"),
    "split": Key(
        splits.checked_split,
        "how they share an image: auto (default), or degrees as in guidance=2 patches=2 stale_after=5",
        _SEVERAL | {"metavar": "DEGREE"},
    ),
    "rehearsal": Key(boolean, "time only rank 0's share, alone on one GPU, for a projection", _SWITCH),
}
KEYS = {
    "models": Key(_models, ", ".join(MODELS), _SEVERAL),
    "variants": Key(names, ", ".join([*VARIANTS, "module:function"]), _SEVERAL),
    "lossy": Key(names, "variants that are meant to change the image", _SEVERAL),
    **WORKLOAD_KEYS,
    **RUN_KEYS,
    **RANK_KEYS,
}


def checks_of(keys: dict[str, Key]) -> dict[str, Check]:
    return {name: key.check for name, key in keys.items()}


def checked(values: dict[str, Any], checks: dict[str, Check]) -> dict[str, Any]:
    """Pass each value through the check of its key, and name the key in any error."""
    result = {}
    for spelled, value in values.items():
        key = spelled if spelled in checks else choose("key", spelled, checks)
        if key in result:
            raise BadInput(f"{key} is given twice")
        try:
            result[key] = checks[key](value)
        except ValueError as error:
            raise BadInput(f"{key}: {error}") from error
    return result


def workload_of(entry: dict[str, Any], device: str) -> Workload:
    """Fill in what an entry of `Settings.models` leaves open, which depends on the device."""
    model, info = entry["model"], MODELS[entry["model"]]
    first, second = entry.get("checkpoint"), entry.get("second_checkpoint")
    has_second, is_own = model in ("controlnet", "sdxl-refiner"), model == OWN
    usual, kind = catalog.usual(model), entry.get("kind", STEADY)
    scheduler = entry.get("scheduler", usual.scheduler)
    if second and not has_second:
        raise BadInput(f"second_checkpoint is not valid for {model}; valid models: controlnet, sdxl-refiner")
    if entry.get("tiny") and (first or second):
        raise BadInput("tiny models have random weights; give either tiny or a checkpoint")
    if kind == SERVING and model not in SERVING_MODELS:
        raise BadInput(f"kind: serving is not valid for {model}; valid models: {', '.join(SERVING_MODELS)}")
    if entry.get("setup") == "sequential-offload" and device != "cuda":
        raise BadInput("the set-up sequential-offload needs a GPU")
    if is_own and not first:
        raise BadInput(f"the model {OWN} needs a checkpoint")
    if usual.scheduler == "published" and scheduler != "published":
        raise BadInput(f"the model {model} takes no scheduler but its checkpoint's; give published")

    trained = [bool(first) or model == "cifar10", *([bool(second)] if has_second else [])]
    tiny = entry.get("tiny", device == "cpu") and not any(trained)
    sides, usual_steps = catalog.size_and_steps(model, tiny or (is_own and device == "cpu"))
    height, width = entry.get("size", sides)
    if height % (grain := catalog.grain(model)) or width % grain:
        raise BadInput(f"size: {height}x{width} is not valid for {model}; give multiples of {grain}")
    if model == "cifar10":
        height, width, scheduler = info.size, info.size, "ddim"
    steps = entry.get("steps", usual_steps)
    if steps < info.min_steps:
        raise BadInput(f"steps: {steps} is not valid for {model}; give {info.min_steps} to {MAX_STEPS}")
    dtype = entry.get("dtype", "fp32" if device == "cpu" else usual.dtype)
    weights = "trained" if all(trained) else "partly trained" if any(trained) else "random"
    batch, setup = entry.get("batch", 1), entry.get("setup")
    return Workload(
        model, height, width, steps, batch, dtype, scheduler, tiny, weights, first, second, kind, setup
    )
