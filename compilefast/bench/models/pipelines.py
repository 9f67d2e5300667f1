"""Whole pipelines, with seeded random weights or a checkpoint's, and the arguments to call them with."""

import inspect
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import PIL.Image
import torch

from compilefast.bench.errors import choose
from compilefast.bench.models import catalog, ip_adapter, transformer_pipelines
from compilefast.bench.models.architectures import NOISE_SCHEDULE
from compilefast.bench.models.catalog import CIFAR10_CHECKPOINT, MODELS, OWN, REFINER_STRENGTH, SCHEDULERS
from compilefast.bench.models.checkpoints import weight_variant
from compilefast.bench.models.components import build_component, build_tokenizer

_CANNY_MODE = 3
_NO_SAFETY_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


@dataclass
class BaseThenRefiner:
    """Two pipelines that share a text encoder and a VAE, called as one."""

    base: Any
    refiner: Any

    def __call__(self, *, height: int, width: int, output_type: str = "pil", **shared: Any) -> Any:
        latents = self.base(height=height, width=width, output_type="latent", **shared).images
        return self.refiner(image=latents, strength=REFINER_STRENGTH, output_type=output_type, **shared)


@dataclass
class Wrapped:
    """A variant's own callable, and the pipeline that does its work."""

    call: Callable[..., Any]
    pipe: Any

    def __call__(self, **kwargs: Any) -> Any:
        return self.call(**kwargs)


def pipelines_of(model: Any) -> list[Any]:
    """The diffusers pipelines in a model: two for "sdxl-refiner", otherwise one."""
    parts = [model.base, model.refiner] if isinstance(model, BaseThenRefiner) else [model]
    return [part.pipe if isinstance(part, Wrapped) else part for part in parts]


def images_of(output: Any) -> Any:
    """A pipeline's images, or the frames of all its videos."""
    if hasattr(output, "frames"):
        return [frame for video in output.frames for frame in video]
    return output.images


def upcasts_vae(pipe: Any) -> bool:
    """Whether it moves its VAE to fp32 for each decode."""
    return hasattr(pipe, "upcast_vae") and pipe.vae.config.force_upcast and pipe.vae.dtype == torch.float16


def build(
    name: str,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    tiny: bool = False,
    scheduler: str = "euler",
    checkpoint: str | None = None,
    second_checkpoint: str | None = None,
) -> Any:
    """Build a model of `catalog.MODELS`. Weights that no checkpoint gives are seeded and random.

    `second_checkpoint` holds the ControlNet or the refiner. The scheduler "published" keeps the
    checkpoint's own, and lets SDXL decode in fp32; with any other the VAE runs in `dtype`.
    """
    name = choose("model", name, MODELS)
    scheduler = choose("scheduler", scheduler, SCHEDULERS)
    random = partial(build_component, device=device, dtype=dtype, tiny=tiny)
    if name == "cifar10":
        unet = _unconditional_unet(checkpoint or CIFAR10_CHECKPOINT, dtype)
        model = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    elif name == OWN:
        model = _own(str(checkpoint), dtype)
    elif name in catalog.TRANSFORMERS:
        model = transformer_pipelines.build(name, random)
    elif name.startswith("sdxl"):
        kind = diffusers.StableDiffusionXLPipeline
        model = (
            _load(kind, checkpoint, dtype, add_watermarker=False)
            if checkpoint
            else _random_sdxl(name, random)
        )
    else:
        kind = diffusers.StableDiffusionPipeline
        model = (
            _load(kind, checkpoint, dtype, **_NO_SAFETY_CHECKER) if checkpoint else _random_sd(name, random)
        )
    if name == "sdxl-refiner":
        model = BaseThenRefiner(model, _refiner(model, random, second_checkpoint, dtype))
    elif name == "controlnet":
        model = _with_controlnet(model, random, second_checkpoint, dtype)
    elif name == "sdxl-union":
        parts = model.components | {"controlnet": random("union"), "add_watermarker": False}
        model = diffusers.StableDiffusionXLControlNetUnionPipeline(**parts)
    elif name == "sdxl-ip-adapter":
        ip_adapter.load_into(model, tiny)

    for pipe in pipelines_of(model):
        pipe.to(device, silence_dtype_warnings=True)
        pipe.set_progress_bar_config(disable=True)
        if scheduler != "published" and name != "cifar10" and catalog.usual(name).scheduler != "published":
            pipe.scheduler = _scheduler(scheduler, pipe.scheduler.config)
            pipe.vae.register_to_config(force_upcast=False)
    return model


def call_kwargs(
    name: str,
    device: torch.device | str = "cpu",
    *,
    tiny: bool = False,
    prompt: str = "a lighthouse at dusk",
    seed: int = 0,
    height: int | None = None,
    width: int | None = None,
    steps: int | None = None,
    batch: int = 1,
    dtype: torch.dtype = torch.float32,
    tokens: int | None = None,
) -> dict[str, Any]:
    """The arguments of one pipeline call. Size and steps default to the model's own.

    The transformers get embeddings in `dtype`, seeded by the prompt, and `tokens` long if that is given.
    """
    name = choose("model", name, MODELS)
    size, usual_steps = catalog.size_and_steps(name, tiny)
    generator = torch.Generator("cpu" if torch.device(device).type == "meta" else device).manual_seed(seed)
    kwargs = {"num_inference_steps": steps or usual_steps, "generator": generator}
    if name == "cifar10":
        return kwargs | {"batch_size": batch}
    height, width = height or size[0], width or size[1]
    kwargs |= {"height": height, "width": width}
    if name in catalog.TRANSFORMERS:
        return kwargs | transformer_pipelines.call_kwargs(name, prompt, batch, device, dtype, tiny, tokens)
    kwargs |= {"prompt": prompt, "num_images_per_prompt": batch}
    if name == "controlnet":
        kwargs["image"] = _edge_map(height, width, seed)
    elif name == "sdxl-union":
        kwargs |= {"control_image": [_edge_map(height, width, seed)], "control_mode": [_CANNY_MODE]}
    elif name == "sdxl-ip-adapter":
        kwargs["ip_adapter_image_embeds"] = ip_adapter.embeddings(seed, device, dtype, tiny)
    elif name == "sdxl-turbo":
        kwargs["guidance_scale"] = 0.0
    return kwargs


def _edge_map(height: int, width: int, seed: int) -> PIL.Image.Image:
    """Black and white like a Canny map, which also makes it exact in every dtype."""
    edges = np.random.default_rng(seed).random((height, width)) < 0.1
    return PIL.Image.fromarray(edges).convert("RGB")


def _scheduler(name: str, config: Any) -> Any:
    return getattr(diffusers, SCHEDULERS[name]).from_config(dict(config))


def _load(kind: Any, checkpoint: str, dtype: torch.dtype, **components: Any) -> Any:
    """Load a diffusers pipeline or model class, taking `components` as given."""
    if Path(checkpoint).is_file():
        return kind.from_single_file(checkpoint, dtype=dtype, **components)
    return kind.from_pretrained(checkpoint, dtype=dtype, variant=weight_variant(checkpoint), **components)


def _own(checkpoint: str, dtype: torch.dtype) -> Any:
    kind = getattr(diffusers, diffusers.DiffusionPipeline.load_config(checkpoint)["_class_name"])
    taken = inspect.signature(kind).parameters
    unchecked = {key: off for key, off in _NO_SAFETY_CHECKER.items() if key in taken}
    return _load(kind, checkpoint, dtype, **unchecked)


def _unconditional_unet(checkpoint: str, dtype: torch.dtype) -> Any:
    path, kind = Path(checkpoint), diffusers.UNet2DModel
    if not path.is_file():
        return _load(kind, str(path / "unet") if (path / "unet").is_dir() else checkpoint, dtype)
    # diffusers has no single-file loader for this class, and only `from_pretrained` renames old keys.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as staged:
        kind.from_config(kind.load_config(CIFAR10_CHECKPOINT)).save_config(staged)
        shutil.copyfile(path, Path(staged, diffusers.utils.SAFETENSORS_WEIGHTS_NAME))
        return _load(kind, staged, dtype)


def _random_sd(name: str, random: Any) -> Any:
    unet, text_encoder, scheduler = "unet-sd15", "clip-l", _scheduler("pndm", NOISE_SCHEDULE)
    if name == "sd21":
        unet, text_encoder = "unet-sd21", "clip-h"
        scheduler = _scheduler("ddim", NOISE_SCHEDULE | {"prediction_type": "v_prediction"})
    return diffusers.StableDiffusionPipeline(
        unet=random(unet),
        vae=random("vae", sample_size=MODELS[name].size, scaling_factor=0.18215),
        text_encoder=random(text_encoder),
        tokenizer=build_tokenizer(),
        scheduler=scheduler,
        **_NO_SAFETY_CHECKER,
    )


def _with_controlnet(base: Any, random: Any, checkpoint: str | None, dtype: torch.dtype) -> Any:
    net = _load(diffusers.ControlNetModel, checkpoint, dtype) if checkpoint else random("controlnet")
    return diffusers.StableDiffusionControlNetPipeline(controlnet=net, **base.components | _NO_SAFETY_CHECKER)


def _random_sdxl(name: str, random: Any) -> Any:
    scheduler = _scheduler("euler", NOISE_SCHEDULE)
    if name == "sdxl-turbo":
        trailing = NOISE_SCHEDULE | {"timestep_spacing": "trailing"}
        scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(trailing)
    return diffusers.StableDiffusionXLPipeline(
        unet=random("unet-sdxl"),
        vae=random("vae", sample_size=1024, scaling_factor=0.13025),
        text_encoder=random("clip-l"),
        text_encoder_2=random("clip-g"),
        tokenizer=build_tokenizer(),
        tokenizer_2=build_tokenizer(),
        scheduler=scheduler,
        add_watermarker=False,
    )


def _refiner(base: Any, random: Any, checkpoint: str | None, dtype: torch.dtype) -> Any:
    kind = diffusers.StableDiffusionXLImg2ImgPipeline
    shared = {"vae": base.vae, "text_encoder_2": base.text_encoder_2, "add_watermarker": False}
    if checkpoint:
        return _load(kind, checkpoint, dtype, **shared)
    return kind(
        unet=random("unet-refiner"),
        text_encoder=None,
        tokenizer=None,
        tokenizer_2=base.tokenizer_2,
        scheduler=_scheduler("euler", NOISE_SCHEDULE),
        requires_aesthetics_score=True,
        force_zeros_for_empty_prompt=False,
        **shared,
    )
