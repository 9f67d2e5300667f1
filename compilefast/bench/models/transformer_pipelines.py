"""Pipelines around a transformer. They have no text encoders, and are given seeded prompt embeddings."""

import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch

from compilefast.bench.models.architectures import TINY_TEXT_WIDTH, Config
from compilefast.bench.models.catalog import MODELS

# Fixed, or stock would compile again for each prompt. They count where a pipeline masks or does not pad.
PROMPT_TOKENS, NEGATIVE_TOKENS = 40, 8
TINY_PADDED_TOKENS = 48
TINY_FRAMES = 9  # three latent frames, since a video VAE treats the first two differently
_FASTEST_WAVE = 1e-3  # at full strength, in radians a unit of the timestep
_FLOW = "FlowMatchEulerDiscreteScheduler"


@dataclass(frozen=True)
class Family:
    pipeline: str
    vae: str
    scheduler: str
    schedule: Config
    width: int  # of a prompt's tokens
    padded_to: int | None
    pooled_width: int | None = None
    has_negative: bool = False
    mask: str | None = None  # the argument that takes one
    takes_lists: bool = False  # of one tensor an image, in place of a batch
    call: Config = field(default_factory=dict)


FAMILIES = {
    "flux": Family("FluxPipeline", "vae-flux", _FLOW, {"use_dynamic_shifting": True}, 4096, 512, 768),
    "flux-schnell": Family("FluxPipeline", "vae-flux", _FLOW, {}, 4096, 256, 768, call={"guidance_scale": 0}),
    "sd35-medium": Family("StableDiffusion3Pipeline", "vae-sd3", _FLOW, {"shift": 3}, 4096, 333, 2048, True),
    "pixart": Family(
        "PixArtSigmaPipeline",
        "vae-sdxl",
        "DPMSolverMultistepScheduler",
        {},
        width=4096,
        padded_to=300,
        has_negative=True,
        mask="prompt_attention_mask",
        call={"negative_prompt": None, "use_resolution_binning": False},
    ),
    "wan": Family(
        "WanPipeline",
        "vae-wan",
        "UniPCMultistepScheduler",
        {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3},
        width=4096,
        padded_to=512,
        has_negative=True,
    ),
    "qwen-image": Family(
        "QwenImagePipeline",
        "vae-qwen",
        _FLOW,
        {"use_dynamic_shifting": True},
        width=3584,
        padded_to=None,
        has_negative=True,
        mask="prompt_embeds_mask",
    ),
    "z-image": Family(
        "ZImagePipeline",
        "vae-flux",
        _FLOW,
        {"shift": 3},
        2560,
        None,
        takes_lists=True,
        call={"guidance_scale": 0},
    ),
}


def build(name: str, random: Callable[[str], Any]) -> Any:
    family = FAMILIES[name]
    kind, scheduler = getattr(diffusers, family.pipeline), getattr(diffusers, family.scheduler)
    absent = {
        key: None for key in inspect.signature(kind).parameters if key.startswith(("text_", "tokenizer"))
    }
    transformer = random(name)
    _smooth_in_time(transformer)
    return kind(
        transformer=transformer, vae=random(family.vae), scheduler=scheduler(**family.schedule), **absent
    )


@torch.no_grad()
def _smooth_in_time(transformer: torch.nn.Module) -> None:
    """Damp the weights of the timestep's fast waves.

    bf16 moves a timestep by up to 4, which turns those round. Undamped, eager FLUX would be some 40% off
    against fp32, and a gate at twice eager's error would pass nearly anything.
    """
    for path, weight in transformer.named_parameters():
        if path.endswith(("timestep_embedder.linear_1.weight", "guidance_embedder.linear_1.weight")):
            half = weight.shape[1] // 2
            frequencies = 1e-4 ** (torch.arange(half, device=weight.device) / half)
            gains = (_FASTEST_WAVE / frequencies).clamp(max=1).repeat(2)
            weight.mul_(gains / gains.square().mean().sqrt())


def call_kwargs(
    name: str,
    prompt: str,
    batch: int,
    device: torch.device | str,
    dtype: torch.dtype,
    tiny: bool,
    tokens: int | None,
) -> dict[str, Any]:
    family, generator = FAMILIES[name], torch.Generator().manual_seed(zlib.crc32(ascii(prompt).encode()))

    def seeded(*shape: int, width: int) -> torch.Tensor:
        values = torch.randn(1, *shape, TINY_TEXT_WIDTH if tiny else width, generator=generator)
        return torch.cat([values.to(device, dtype)] * batch)

    kwargs = dict(family.call)
    if (frames := MODELS[name].frames) > 1:
        kwargs["num_frames"] = TINY_FRAMES if tiny else frames
    sides = {"": tokens or PROMPT_TOKENS} | ({"negative_": NEGATIVE_TOKENS} if family.has_negative else {})
    padded_to = family.padded_to and (tokens or (TINY_PADDED_TOKENS if tiny else family.padded_to))
    for prefix, used in sides.items():
        length = padded_to or used
        embeddings = seeded(length, width=family.width)
        kwargs[f"{prefix}prompt_embeds"] = list(embeddings) if family.takes_lists else embeddings
        if family.pooled_width:
            kwargs[f"{prefix}pooled_prompt_embeds"] = seeded(width=family.pooled_width)
        if family.mask:
            kwargs[prefix + family.mask] = (torch.arange(length) < used).long().repeat(batch, 1).to(device)
    return kwargs
