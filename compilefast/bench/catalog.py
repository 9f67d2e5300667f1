"""What is known of each model without importing torch."""

from dataclasses import dataclass

CIFAR10_CHECKPOINT = "google/ddpm-cifar10-32"
TINY_SIZE = 64
TINY_STEPS = 4
REFINER_STRENGTH = 0.3


@dataclass(frozen=True)
class ModelInfo:
    description: str
    size: int
    steps: int
    parameters: float  # over all components; used to plan memory
    compile_effort: float  # relative time that torch.compile needs; used to start the longest first
    min_steps: int = 1


MODELS = {
    "sd15": ModelInfo("Stable Diffusion 1.5", 512, 50, 1.07e9, 1.0),
    "sd21": ModelInfo("Stable Diffusion 2.1 (768-v)", 768, 50, 1.29e9, 1.1),
    "controlnet": ModelInfo("Stable Diffusion 1.5 with a ControlNet", 512, 50, 1.43e9, 1.3),
    "sdxl": ModelInfo("SDXL base", 1024, 30, 3.47e9, 1.5),
    "sdxl-refiner": ModelInfo("SDXL base, then the refiner for 30% of the steps", 1024, 30, 5.73e9, 2.7, 4),
    "cifar10": ModelInfo(f"{CIFAR10_CHECKPOINT}, trained; always at 32 px with DDIM", 32, 50, 3.6e7, 0.5),
}


def steps_text(model: str, steps: int) -> str:
    refined = f" + {int(steps * REFINER_STRENGTH)}" if model == "sdxl-refiner" else ""
    return f"{steps}{refined} steps"
