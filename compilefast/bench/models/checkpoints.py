"""What a checkpoint holds, from its configuration and headers. Whatever would not load is refused here."""

import functools
import inspect
import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from compilefast.bench.errors import BadInput
from compilefast.bench.files import MIB, read_text
from compilefast.bench.models.catalog import CIFAR10_CHECKPOINT, DENOISERS, MODELS, OWN, TRANSFORMERS
from compilefast.bench.results import Workload

INDEX = "model_index.json"
_REFINER = "refiner"
_SD, _SD2 = ("sd15", "sd21", "controlnet"), ("sd21", "sd15", "controlnet")
_SDXL = "sdxl", "sdxl-refiner", "sdxl-turbo"
# A single file shows its family by its text encoder's keys. The first match counts.
_FAMILY_KEYS = {
    "conditioner.embedders.1.model.": _SDXL,
    "conditioner.embedders.0.model.": (_REFINER,),
    "cond_stage_model.model.": _SD2,
    "cond_stage_model.": _SD,
    "down_blocks.0.downsamplers.": ("cifar10",),
}
_WEIGHTS = re.compile(r"\w+(?:-\d+-of-\d+)?(?:\.(\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)")
_NEEDED_ARGUMENTS = ("prompt", "height", "width", "num_inference_steps", "num_images_per_prompt", "generator")
_OTHER_TASKS = re.compile(
    r"num_frames|video_length|strength|(mask|control)_image|controlnet_.*|prior_.*_scale"
)
_WEIGHTLESS = re.compile("Tokenizer|Scheduler|Processor")
_UNUSED_COMPONENTS = ("safety_checker", "feature_extractor")


def models_for(checkpoint: str) -> tuple[str, ...]:
    """The models that can take this checkpoint, the likeliest first."""
    if Path(checkpoint).is_file():
        keys = _shapes(Path(checkpoint))
        for prefix, family in _FAMILY_KEYS.items():
            if any(key.startswith(prefix) for key in keys):
                return family
        raise BadInput(f"{checkpoint} is no whole SD or SDXL checkpoint; give its diffusers folder instead")
    if _config(checkpoint, "config.json", required=False).get("_class_name") == "UNet2DModel":
        return ("cifar10",)
    parts = _components(checkpoint)
    if parts.get("unet") == "UNet2DModel" and set(parts) <= {"unet", "scheduler"}:
        return ("cifar10",)
    unet = _config(checkpoint, "unet/config.json") if parts.get("unet") == "UNet2DConditionModel" else {}
    if unet.get("in_channels") != 4 or unet.get("class_embed_type") or "vae" not in parts:
        return (OWN,)
    if unet.get("addition_embed_type") == "text_time" and "text_encoder_2" in parts:
        return (*_SDXL, OWN) if "text_encoder" in parts else (_REFINER,)
    if parts.get("text_encoder") == "CLIPTextModel" and not unet.get("addition_embed_type"):
        return (*(_SD2 if unet.get("cross_attention_dim") == 1024 else _SD), OWN)
    return (OWN,)


def check(workload: Workload) -> None:
    model, second = workload.model, workload.second_checkpoint
    first = workload.checkpoint or (CIFAR10_CHECKPOINT if model == "cifar10" else None)
    if first and model not in (fitting := models_for(first)):
        kind = "a single file" if Path(first).is_file() else _class_name(first)
        advice = f"give --models {fitting[0]}"
        if fitting[0] == _REFINER:
            advice = "it is a refiner: give it as --second-checkpoint of sdxl-refiner"
        raise BadInput(f"{first} ({kind}) is no checkpoint of {model}; {advice}")
    if first and model == OWN:
        _check_text_to_image(first)
    if second and model == "sdxl-refiner" and models_for(second)[0] not in (_REFINER, "sdxl"):
        raise BadInput(f"{second} is no SDXL refiner")
    if model == "controlnet":
        _check_controlnet(first, second)
    for checkpoint in filter(None, (first, second)):
        for folder in _model_folders(Path(checkpoint)):
            _check_weights(folder)
        weight_variant(checkpoint)


def weight_variant(checkpoint: str) -> str | None:
    """None where plain weights are there; else the variant that every component has, such as "fp16"."""
    offered = [set(_variants(folder).values()) for folder in _model_folders(Path(checkpoint))]
    if not (lacking := [variants for variants in offered if None not in variants]):
        return None
    if not (common := set.intersection(*lacking)):
        raise BadInput(f"the components of {checkpoint} have no weight variant in common")
    return "fp16" if "fp16" in common else min(map(str, common))


@functools.cache
def parameters(workload: Workload) -> float:
    """For planning memory."""
    loaded = []
    if workload.model == OWN and workload.checkpoint:
        wanted = None, weight_variant(workload.checkpoint)
        for folder in _model_folders(Path(workload.checkpoint)):
            files = _variants(folder).items()
            loaded += [path for path, variant in files if variant in wanted and path.suffix == ".safetensors"]
    counted = sum(math.prod(shape) for path in loaded for shape in _shapes(path).values())
    return counted or MODELS[workload.model].parameters


@functools.cache
def has_transformer(workload: Workload) -> bool:
    if workload.model == OWN and workload.checkpoint:
        return "transformer" in _components(workload.checkpoint)
    return workload.model in TRANSFORMERS


def digest(workload: Workload) -> str:
    """Of the end of each weight file: enough to tell two checkpoints apart, without reading gigabytes."""
    checksum = 0
    for path in _weight_files(*workload.checkpoints):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - MIB))
            checksum = zlib.crc32(file.read(), checksum)
    return f"{checksum:08x}" if checksum else ""


def _check_text_to_image(checkpoint: str) -> None:
    import diffusers

    name = _class_name(checkpoint)
    if not inspect.isclass(kind := getattr(diffusers, name, None)):
        raise BadInput(f"{checkpoint} holds a {name}, which diffusers {diffusers.__version__} does not have")
    taken = inspect.signature(kind.__call__).parameters
    unfit = [f"takes {argument}" for argument in taken if _OTHER_TASKS.fullmatch(argument)]
    unfit += [f"takes no {argument}" for argument in _NEEDED_ARGUMENTS if argument not in taken]
    if not set(DENOISERS) & set(_components(checkpoint)):
        unfit.append("has no UNet or transformer")
    if unfit:
        raise BadInput(f"{checkpoint} holds a {name}, which {unfit[0]}; only plain text-to-image is timed")


def _check_controlnet(base: str | None, net: str | None) -> None:
    def prompt_width(checkpoint: str | None, config: str) -> object:
        if checkpoint and not Path(checkpoint).is_file():
            return _config(checkpoint, config).get("cross_attention_dim")
        shapes = _shapes(Path(checkpoint)).items() if checkpoint else ()
        return next((shape[-1] for key, shape in shapes if key.endswith("attn2.to_k.weight")), 768)

    if net and not Path(net).is_file() and _class_name(net) != "ControlNetModel":
        raise BadInput(f"{net} holds a {_class_name(net)}, and no ControlNetModel")
    widths = prompt_width(base, "unet/config.json"), prompt_width(net, "config.json")
    if widths[0] != widths[1]:
        raise BadInput("the UNet takes prompts of width {}, and the ControlNet of width {}".format(*widths))


def _check_weights(folder: Path) -> None:
    if not _variants(folder):
        raise BadInput(f"{folder} has no weights")
    for index in folder.glob("*.index*.json"):
        shards = set(map(str, dict(_config(str(folder), index.name).get("weight_map") or {}).values()))
        if (missing := {name for name in shards if not (folder / name).exists()}) and missing != shards:
            raise BadInput(f"{folder} lacks {min(missing)}, which {index.name} names")
    for path in folder.glob("*.safetensors"):
        _shapes(path)


def _variants(folder: Path) -> dict[Path, str | None]:
    """Its weight files, each with what its name has before the ending."""
    return {path: match[1] for path in folder.iterdir() if (match := _WEIGHTS.fullmatch(path.name))}


def _model_folders(root: Path) -> list[Path]:
    """The folders that must hold weights; none for a single file or a Hub id."""
    if not root.is_dir():
        return []
    if (root / "config.json").exists() or not (root / INDEX).exists():
        return [root]
    parts = _components(str(root))
    if missing := [name for name in parts if not (root / name).is_dir()]:
        raise BadInput(f"{root} has no folder {missing[0]}, which its {INDEX} names")
    return [root / name for name, kind in parts.items() if not _WEIGHTLESS.search(kind)]


def _weight_files(*checkpoints: str | None) -> Iterator[Path]:
    for root in map(Path, filter(None, checkpoints)):
        if root.is_file():
            yield root
        for folder in _model_folders(root):
            yield from sorted(folder.glob("*.safetensors"))


def _shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise BadInput(f"{path} is damaged, cut short or only a Git LFS pointer ({error})") from error


def _class_name(checkpoint: str) -> str:
    config = _config(checkpoint, INDEX, required=False) or _config(checkpoint, "config.json")
    return str(config.get("_class_name"))


def _components(checkpoint: str) -> dict[str, str]:
    """The name of each one's class."""
    return {
        name: str(entry[1])
        for name, entry in _config(checkpoint, INDEX).items()
        if isinstance(entry, list) and len(entry) == 2 and entry[1] and name not in _UNUSED_COMPONENTS
    }


def _config(checkpoint: str, name: str, required: bool = True) -> dict[str, Any]:
    path = Path(checkpoint, name) if Path(checkpoint).is_dir() else _from_hub(checkpoint, name)
    if path is None or not path.exists():
        if required:
            raise BadInput(f"{checkpoint} is no diffusers checkpoint of this kind: it has no {name}")
        return {}
    try:
        return dict(json.loads(read_text(path, "configuration", 64 * MIB)))
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInput(f"{path} is no JSON object: {error}") from error


@functools.cache
def _from_hub(checkpoint: str, name: str) -> Path | None:
    """A repository that is in the cache is not asked about the files that it lacks there."""
    import huggingface_hub

    cached = {each: huggingface_hub.try_to_load_from_cache(checkpoint, each) for each in (name, INDEX)}
    if isinstance(found := cached[name], str):
        return Path(found)
    if isinstance(cached[INDEX], str) and name == "config.json":
        return None
    try:
        return Path(huggingface_hub.hf_hub_download(checkpoint, name))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the Hub's errors share no base class
        raise BadInput(
            f"the checkpoint {checkpoint!r} is not on this disk, and the Hub did not give its {name} "
            f"({type(error).__name__}); valid choices: a Hub id, a folder or a .safetensors file"
        ) from error
