"""What is known of each model without importing torch."""

from dataclasses import dataclass
from typing import NamedTuple

CIFAR10_CHECKPOINT = "google/ddpm-cifar10-32"
OWN = "own"
DENOISERS = ("unet", "transformer", "transformer_2")
REFINER_STRENGTH = 0.3
DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
SCHEDULERS = {
    "euler": "EulerDiscreteScheduler",
    "ddim": "DDIMScheduler",
    "pndm": "PNDMScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
    "published": "the checkpoint's own",
}


@dataclass(frozen=True)
class ModelInfo:
    description: str
    size: int
    steps: int
    parameters: float  # over all components; used to plan memory
    compile_effort: float  # relative time that torch.compile needs; used to start the longest first
    min_steps: int = 1
    width: int | None = None  # where `size` is the height alone
    frames: int = 1
    has_causal_vae: bool = False
    takes_loras: bool = True
    has_adapter: bool = False  # a ControlNet or an IP-Adapter, whose scale a request may change

    @property
    def sides(self) -> tuple[int, int]:
        return self.size, self.width or self.size


TRANSFORMERS = {
    "flux": ModelInfo("FLUX.1-dev", 1024, 28, 1.2e10, 0.5),
    "flux-schnell": ModelInfo("FLUX.1-schnell", 1024, 4, 1.2e10, 0.5),
    "sd35-medium": ModelInfo("Stable Diffusion 3.5 Medium", 1024, 28, 2.33e9, 0.5),
    "pixart": ModelInfo("PixArt-Sigma", 1024, 20, 6.95e8, 0.5, takes_loras=False),
    "wan": ModelInfo(
        "Wan 2.1 1.3B, 17 frames", 480, 50, 1.55e9, 1.0, width=832, frames=17, has_causal_vae=True
    ),
    "qwen-image": ModelInfo("Qwen-Image", 1024, 50, 2.06e10, 0.7, has_causal_vae=True),
    "z-image": ModelInfo("Z-Image-Turbo", 1024, 8, 6.24e9, 0.5),
}
MODELS = {
    "sd15": ModelInfo("Stable Diffusion 1.5", 512, 50, 1.07e9, 1.0),
    "sd21": ModelInfo("Stable Diffusion 2.1 (768-v)", 768, 50, 1.29e9, 1.1),
    "controlnet": ModelInfo("Stable Diffusion 1.5 with a ControlNet", 512, 50, 1.43e9, 1.3, has_adapter=True),
    "sdxl": ModelInfo("SDXL base", 1024, 30, 3.47e9, 1.5),
    "sdxl-refiner": ModelInfo("SDXL base, then the refiner for 30% of the steps", 1024, 30, 5.73e9, 2.7, 4),
    "sdxl-turbo": ModelInfo("SDXL-Turbo: SDXL with no guidance", 512, 4, 3.47e9, 1.5),
    "sdxl-ip-adapter": ModelInfo("SDXL with an IP-Adapter", 1024, 30, 3.82e9, 1.7, has_adapter=True),
    "sdxl-union": ModelInfo("SDXL with a ControlNet Union", 1024, 30, 4.72e9, 2.0, has_adapter=True),
    "cifar10": ModelInfo(f"{CIFAR10_CHECKPOINT}, trained; always at 32 px with DDIM", 32, 50, 3.6e7, 0.5),
    **TRANSFORMERS,
    OWN: ModelInfo("any other text-to-image pipeline, from --checkpoint", 1024, 28, 1.7e10, 1.5),
}


def size_and_steps(model: str, tiny: bool) -> tuple[tuple[int, int], int]:
    return ((64, 64), 4) if tiny else (MODELS[model].sides, MODELS[model].steps)


def grain(model: str) -> int:
    """Its sides are multiples of this."""
    return 16 if model in TRANSFORMERS else 8


class Usual(NamedTuple):
    dtype: str  # on a GPU
    scheduler: str  # a model whose usual one is "published" takes no other


def usual(model: str) -> Usual:
    return Usual("bf16", "published") if model == OWN or model in TRANSFORMERS else Usual("fp16", "euler")


def steps_text(model: str, steps: int) -> str:
    refined = f" + {int(steps * REFINER_STRENGTH)}" if model == "sdxl-refiner" else ""
    return "1 step" if steps == 1 else f"{steps}{refined} steps"
