"""Exact counts of what the fused engine makes of the full-size models: a regression gate that needs no GPU.

The models live on the meta device, where ops have shapes and no values.
"""

import json
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import torch

from compilefast import api
from compilefast.bench.errors import EXIT_FAILED, BadInput
from compilefast.bench.files import MIB, read_text, write_atomically
from compilefast.bench.models.catalog import MODELS
from compilefast.bench.models.components import build_component
from compilefast.bench.reading.render import Table, add_to_step_summary, emit

UPDATE_COMMAND = "python -m compilefast.bench counts --update"
# Each component, with the model whose size it is called at.
COMPONENTS = {
    "unet-sd15": "sd15",
    "unet-sd21": "sd21",
    "controlnet": "controlnet",
    "unet-sdxl": "sdxl",
    "unet-refiner": "sdxl-refiner",
    "vae": "sdxl",
}
_KINDS = ("rewrites", "step_ops", "fallbacks")

Counts = dict[str, dict[str, dict[str, int]]]  # component, then kind, then name


def command(arguments: Namespace) -> int:
    committed = None if arguments.update else read(arguments.file)
    measured = measure()
    if committed is None:
        write_atomically(arguments.file, json.dumps(measured, indent=1) + "\n")
    changes = differences(measured if committed is None else committed, measured)
    emit([shown := table(measured, changes)])
    add_to_step_summary(shown)
    return EXIT_FAILED if changes else 0


def measure(components: Iterable[str] = COMPONENTS) -> Counts:
    counts = {}
    for name in components:
        module = build_component(name, "meta", torch.float16)
        target = module.decoder if name == "vae" else module
        api.compile(target)
        with torch.no_grad():
            target(**_arguments(name, module.config))
        (report,) = api.component_reports(target)
        found = (report.stats.rewrites, report.step_ops, report.stats.fallbacks)
        counts[name] = {kind: dict(sorted(part.items())) for kind, part in zip(_KINDS, found, strict=True)}
    return counts


def read(path: Path) -> Counts:
    try:
        return msgspec.json.decode(read_text(path, "counts file", MIB), type=Counts)
    except (BadInput, msgspec.DecodeError) as error:
        raise BadInput(f"{error}; `{UPDATE_COMMAND}` writes {path}") from error


def differences(committed: Counts, measured: Counts) -> list[str]:
    before, after = _flattened(committed), _flattened(measured)
    return [
        f"{', '.join(key)}: {before.get(key, 0)} in the file, {after.get(key, 0)} now"
        for key in before | after
        if before.get(key, 0) != after.get(key, 0)
    ]


def table(measured: Counts, changes: list[str]) -> Table:
    parts = list(measured.values())
    passes = sorted({name for part in parts for name in part["rewrites"]})
    lines = [
        [f"rewrites: {name}", *(str(part["rewrites"].get(name, 0)) for part in parts)] for name in passes
    ]
    for label, kind in (("ops left per step", "step_ops"), ("fallbacks", "fallbacks")):
        lines.append([label, *(str(sum(part[kind].values())) for part in parts)])
    verdict = "The counts changed. If that is meant" if changes else "As committed. To update the file"
    notes = [*changes, f"{verdict}, run: {UPDATE_COMMAND}"]
    return Table("Exact counts for the full-size models, without weights", ["count", *measured], lines, notes)


def _flattened(counts: Counts) -> dict[tuple[str, str, str], int]:
    return {
        (component, kind, name): count
        for component, kinds in counts.items()
        for kind, names in kinds.items()
        for name, count in names.items()
    }


def _arguments(name: str, config: Any) -> dict[str, Any]:
    """One call as the pipeline makes it, with guidance."""

    def empty(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    pixels = MODELS[COMPONENTS[name]].size
    if name == "vae":
        return {"sample": empty(1, 4, pixels // 8, pixels // 8)}
    arguments: dict[str, Any] = {
        "sample": empty(2, 4, pixels // 8, pixels // 8),
        "timestep": empty(dtype=torch.float32),
        "encoder_hidden_states": empty(2, 77, config.cross_attention_dim),
        "return_dict": False,
    }
    if name == "controlnet":
        arguments["controlnet_cond"] = empty(2, 3, pixels, pixels)
    if config.addition_embed_type == "text_time":
        pooled = 1280
        time_ids = (config.projection_class_embeddings_input_dim - pooled) // config.addition_time_embed_dim
        arguments["added_cond_kwargs"] = {"text_embeds": empty(2, pooled), "time_ids": empty(2, time_ids)}
    return arguments
