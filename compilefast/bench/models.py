"""The benchmark's pipelines.

pipe = build("sdxl", device="cuda", dtype=torch.float16)
image = pipe(**call_kwargs("sdxl", device="cuda")).images[0]
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import diffusers
import numpy as np
import PIL.Image
import torch

from compilefast.bench import checkpoints
from compilefast.bench.architectures import NOISE_SCHEDULE
from compilefast.bench.catalog import CIFAR10_CHECKPOINT, MODELS, REFINER_STRENGTH, TINY_SIZE, TINY_STEPS
from compilefast.bench.components import build_component, build_tokenizer
from compilefast.bench.errors import choose

SCHEDULER_CLASSES = {
    "euler": "EulerDiscreteScheduler",
    "ddim": "DDIMScheduler",
    "pndm": "PNDMScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
}
_NO_SAFETY_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


@dataclass
class BaseThenRefiner:
    """Two pipelines that share a text encoder and a VAE, called as one."""

    base: Any
    refiner: Any

    def __call__(self, *, height: int, width: int, output_type: str = "pil", **shared: Any) -> Any:
        latents = self.base(height=height, width=width, output_type="latent", **shared).images
        return self.refiner(image=latents, strength=REFINER_STRENGTH, output_type=output_type, **shared)


def pipelines_of(model: Any) -> list[Any]:
    """The diffusers pipelines in what `build` returned: two for "sdxl-refiner", otherwise itself."""
    return [model.base, model.refiner] if isinstance(model, BaseThenRefiner) else [model]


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
    scheduler = choose("scheduler", scheduler, [*SCHEDULER_CLASSES, "published"])
    random = partial(build_component, device=device, dtype=dtype, tiny=tiny)
    if name == "cifar10":
        unet = checkpoints.load_unconditional_unet(checkpoint or CIFAR10_CHECKPOINT, dtype)
        model = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    elif name == "sdxl":
        model = _sdxl(random, checkpoint, dtype)
    elif name == "sdxl-refiner":
        base = _sdxl(random, checkpoint, dtype)
        model = BaseThenRefiner(base, _refiner(base, random, second_checkpoint, dtype))
    elif name == "controlnet":
        model = _with_controlnet(_sd("sd15", random, checkpoint, dtype), random, second_checkpoint, dtype)
    else:
        model = _sd(name, random, checkpoint, dtype)

    for pipe in pipelines_of(model):
        pipe.to(device, silence_dtype_warnings=True)
        pipe.set_progress_bar_config(disable=True)
        if scheduler != "published" and name != "cifar10":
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
) -> dict[str, Any]:
    """The arguments of one pipeline call. Size and steps default to the model's own."""
    name = choose("model", name, MODELS)
    info = MODELS[name]
    generator = torch.Generator("cpu" if torch.device(device).type == "meta" else device).manual_seed(seed)
    kwargs = {"num_inference_steps": steps or (TINY_STEPS if tiny else info.steps), "generator": generator}
    if name == "cifar10":
        return kwargs | {"batch_size": batch}
    size = TINY_SIZE if tiny else info.size
    height, width = height or size, width or size
    kwargs |= {"prompt": prompt, "num_images_per_prompt": batch, "height": height, "width": width}
    if name == "controlnet":
        kwargs["image"] = _edge_map(height, width, seed)
    return kwargs


def _edge_map(height: int, width: int, seed: int) -> PIL.Image.Image:
    """Black and white like a Canny map, which also makes it exact in every dtype."""
    edges = np.random.default_rng(seed).random((height, width)) < 0.1
    return PIL.Image.fromarray(edges).convert("RGB")


def _scheduler(name: str, config: Any) -> Any:
    return getattr(diffusers, SCHEDULER_CLASSES[name]).from_config(dict(config))


def _sd(name: str, random: Any, checkpoint: str | None, dtype: torch.dtype) -> Any:
    if checkpoint:
        return checkpoints.load(diffusers.StableDiffusionPipeline, checkpoint, dtype, **_NO_SAFETY_CHECKER)
    if name == "sd21":
        text_encoder, scheduler = (
            "clip-h",
            _scheduler("ddim", NOISE_SCHEDULE | {"prediction_type": "v_prediction"}),
        )
    else:
        text_encoder, scheduler = "clip-l", _scheduler("pndm", NOISE_SCHEDULE)
    return diffusers.StableDiffusionPipeline(
        unet=random(f"unet-{name}"),
        vae=random("vae", sample_size=MODELS[name].size, scaling_factor=0.18215),
        text_encoder=random(text_encoder),
        tokenizer=build_tokenizer(),
        scheduler=scheduler,
        **_NO_SAFETY_CHECKER,
    )


def _with_controlnet(base: Any, random: Any, checkpoint: str | None, dtype: torch.dtype) -> Any:
    net = (
        checkpoints.load(diffusers.ControlNetModel, checkpoint, dtype) if checkpoint else random("controlnet")
    )
    return diffusers.StableDiffusionControlNetPipeline(controlnet=net, **base.components | _NO_SAFETY_CHECKER)


def _sdxl(random: Any, checkpoint: str | None, dtype: torch.dtype) -> Any:
    if checkpoint:
        return checkpoints.load(diffusers.StableDiffusionXLPipeline, checkpoint, dtype, add_watermarker=False)
    return diffusers.StableDiffusionXLPipeline(
        unet=random("unet-sdxl"),
        vae=random("vae", sample_size=1024, scaling_factor=0.13025),
        text_encoder=random("clip-l"),
        text_encoder_2=random("clip-g"),
        tokenizer=build_tokenizer(),
        tokenizer_2=build_tokenizer(),
        scheduler=_scheduler("euler", NOISE_SCHEDULE),
        add_watermarker=False,
    )


def _refiner(base: Any, random: Any, checkpoint: str | None, dtype: torch.dtype) -> Any:
    kind = diffusers.StableDiffusionXLImg2ImgPipeline
    shared = {"vae": base.vae, "text_encoder_2": base.text_encoder_2, "add_watermarker": False}
    if checkpoint:
        return checkpoints.load(kind, checkpoint, dtype, **shared)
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
