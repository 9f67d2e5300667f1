"""All that compilefast knows about diffusers: which modules to take, and what their arguments mean."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# One VAE pass covers at most this many pixels, or one image. That fills a GPU, and keeps a large
# batch under the 2^31 elements at which library kernels fail.
_PIXELS_PER_VAE_PASS = 2**20


@dataclass(frozen=True)
class Role:
    timestep: str | None = None  # the argument that a denoising loop walks along
    conditioning: frozenset[str] = frozenset()
    # Numbers that change from call to call, and that `forward` takes as tensors just as well.
    numbers: tuple[tuple[str, tuple[type, ...]], ...] = ()
    late: frozenset[str] = frozenset()  # what a ControlNet delivers
    feeds_unet: bool = False
    output_layout: torch.memory_format = torch.contiguous_format
    is_vae_half: bool = False


_CONDITIONING = frozenset(
    (
        "encoder_hidden_states",
        "encoder_attention_mask",
        "attention_mask",
        "added_cond_kwargs",
        "cross_attention_kwargs",
        "class_labels",
        "timestep_cond",
        "controlnet_cond",
        "conditioning_scale",
    )
)
_RESIDUALS = frozenset(("down_block_additional_residuals", "mid_block_additional_residual"))
_ROLES = {
    "UNet2DConditionModel": Role("timestep", _CONDITIONING, (("timestep", (int, float)),), _RESIDUALS),
    "UNet2DModel": Role("timestep", _CONDITIONING, (("timestep", (int,)),)),  # it truncates a float
    # Its outputs go straight into the UNet, which wants them channels-last.
    "ControlNetModel": Role(
        "timestep",
        _CONDITIONING,
        (("timestep", (int, float)), ("conditioning_scale", (int, float))),
        feeds_unet=True,
        output_layout=torch.channels_last,
    ),
    "Encoder": Role(is_vae_half=True),
    "Decoder": Role(is_vae_half=True),
}
_PIPELINE_PARTS = ("text_encoder", "text_encoder_2", "unet", "controlnet", "vae")
_CONTROL_PIPELINES = ("StableDiffusionControlNetPipeline", "StableDiffusionXLControlNetPipeline")
_XFORMERS_AS_SDPA = {
    "XFormersAttnProcessor": "AttnProcessor2_0",
    "IPAdapterXFormersAttnProcessor": "IPAdapterAttnProcessor2_0",
}


def _diffusers_classes(target: Any) -> list[str]:
    return [kind.__name__ for kind in type(target).__mro__ if kind.__module__.startswith("diffusers.")]


def _is_diffusers_own(target: Any, *names: str) -> bool:
    """A subclass from elsewhere does not count."""
    return type(target).__name__ in names and type(target).__module__.startswith("diffusers.")


def is_pipeline(target: Any) -> bool:
    return "DiffusionPipeline" in _diffusers_classes(target)


def role_of(module: nn.Module) -> Role:
    return next((_ROLES[name] for name in _diffusers_classes(module) if name in _ROLES), Role())


def find_components(target: Any) -> dict[str, nn.Module]:
    """The modules to accelerate, each once, by a name for reports."""
    if is_pipeline(target):
        parts = {name: getattr(target, name, None) for name in _PIPELINE_PARTS}
    elif isinstance(target, nn.Module):
        parts = {type(target).__name__: target}
    else:
        raise TypeError(f"expected a diffusers pipeline or a torch.nn.Module, not {type(target).__name__}")
    names: dict[nn.Module, str] = {}
    for part_name, part in parts.items():
        if isinstance(part, nn.Module):
            for name, module in _callable_parts(part_name, part):
                names.setdefault(module, name)
    if not names:
        raise ValueError(
            f"{type(target).__name__} has none of these components: {', '.join(_PIPELINE_PARTS)}"
        )
    return {name: module for module, name in names.items()}


def _callable_parts(name: str, module: Any) -> list[tuple[str, nn.Module]]:
    classes = _diffusers_classes(module)
    if "MultiControlNetModel" in classes:
        return [(f"{name}.nets.{index}", net) for index, net in enumerate(module.nets)]
    # `encode` and `decode` hold the tiling and the sampling; the halves below them are pure.
    if classes and all(hasattr(module, part) for part in ("encoder", "decoder", "decode")):
        return [(f"{name}.encoder", module.encoder), (f"{name}.decoder", module.decoder)]
    return [(name, module)]


def image_processor_of(target: Any) -> Any | None:
    """A pipeline's image processor, if it is diffusers' own and no variation on it."""
    processor = getattr(target, "image_processor", None) if is_pipeline(target) else None
    return processor if _is_diffusers_own(processor, "VaeImageProcessor") else None


def control_processor_of(target: Any) -> Any | None:
    """What prepares the ControlNet's picture, if it only resizes it and makes RGB floats of it."""
    if not _is_diffusers_own(target, *_CONTROL_PIPELINES):
        return None
    processor = target.control_image_processor
    if not _is_diffusers_own(processor, "VaeImageProcessor") or any(map(callable, vars(processor).values())):
        return None
    config = processor.config
    is_plain = config.do_resize and config.do_convert_rgb and not (config.do_normalize or config.do_binarize)
    return processor if is_plain else None


def reads_timestep_on_host(scheduler: Any) -> bool:
    """Whether it is one of diffusers' own schedulers that only index tables on the host by the timestep."""
    return _is_diffusers_own(scheduler, "DDIMScheduler", "PNDMScheduler")


def why_unsupported(classes: Collection[type]) -> str | None:
    sliced = any(kind.__name__.startswith("SlicedAttn") for kind in classes)
    return "attention slicing is enabled" if sliced else None


def installs_hooks(kwargs: dict[str, Any]) -> bool:
    """transformers hooks a model's layers when first asked for their outputs, as SDXL does."""
    return kwargs.get("output_hidden_states") is True or kwargs.get("output_attentions") is True


def images_per_pass(vae_half: Any, sample: Tensor) -> int:
    scale = 2 ** (len(vae_half.up_blocks) - 1) if hasattr(vae_half, "up_blocks") else 1
    return max(1, _PIXELS_PER_VAE_PASS // max(1, sample.shape[-2] * sample.shape[-1] * scale**2))


@contextmanager
def xformers_read_as_attention(module: nn.Module, classes: Collection[type]) -> Iterator[None]:
    """xformers' kernels are invisible to a recording, so their processors act as PyTorch's meanwhile."""
    swapped: dict[Any, type] = {}
    for layer in module.modules() if any(kind.__name__ in _XFORMERS_AS_SDPA for kind in classes) else ():
        processor = getattr(layer, "processor", None)
        twin = _XFORMERS_AS_SDPA.get(type(processor).__name__)
        # Only then do the two compute the same.
        if twin and layer.scale_qk and layer.norm_q is None and layer.norm_k is None:
            swapped[processor] = type(processor)
            processor.__class__ = getattr(inspect.getmodule(type(processor)), twin)
    try:
        yield
    finally:
        for processor, kind in swapped.items():
            processor.__class__ = kind


def warmup_arguments(pipe: Any, size: tuple[int, int] | None) -> dict[str, Any]:
    """The cheapest call that takes every component through the shapes of a request at `size`."""
    from PIL import Image

    accepted = inspect.signature(pipe.__call__).parameters
    if size and "height" not in accepted and "image" not in accepted:
        raise ValueError(f"{type(pipe).__name__} makes images of one size only; call warmup without sizes")
    side = pipe.unet.config.sample_size
    sides = (side, side) if isinstance(side, int) else side
    height, width = size or [length * getattr(pipe, "vae_scale_factor", 1) for length in sides]
    picture = Image.new("RGB", (width, height), "gray")
    nets = getattr(getattr(pipe, "controlnet", None), "nets", None)
    control = picture if nets is None else [picture] * len(nets)
    candidates = {
        "prompt": "warm-up",
        "height": height,
        "width": width,
        "image": picture if "control_image" in accepted else control,
        "control_image": control,
        "mask_image": Image.new("L", (width, height), "white"),
        "strength": 1.0,
        "num_inference_steps": 2,
        "generator": torch.Generator().manual_seed(0),  # not the caller's random numbers
    }
    return {name: value for name, value in candidates.items() if name in accepted}


@contextmanager
def progress_bar_hidden(pipe: Any) -> Iterator[None]:
    config = getattr(pipe, "_progress_bar_config", {})
    pipe.set_progress_bar_config(disable=True)
    try:
        yield
    finally:
        pipe.set_progress_bar_config(**config)
