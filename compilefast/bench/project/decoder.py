"""How near a trained VAE decoder comes to fp32 in half precision, in eager and through the fused engine."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

import compilefast
from compilefast.bench.errors import BadInput
from compilefast.bench.files import MIB, portable, read_text, write_atomically
from compilefast.bench.reading.render import Table, emit
from compilefast.bench.results import Environment

IMAGES = 4


@dataclass(frozen=True)
class Measured:
    environment: Environment
    weights: str
    size: tuple[int, int]
    psnr_db: dict[str, list[float]]  # by variant, of each image against fp32


def command(arguments: Namespace) -> int:
    from compilefast.bench.running import environment

    machine = environment.describe(None)
    weights = ", ".join(filter(None, [portable(arguments.checkpoint), arguments.weights_note]))
    decibels = measure(arguments.checkpoint, machine.device, arguments.size)
    measured = Measured(machine, weights, arguments.size, decibels)
    write_atomically(arguments.output, msgspec.json.format(msgspec.json.encode(measured)).decode() + "\n")
    emit([table(measured)])
    return 0


def measure(checkpoint: str, device: str, size: tuple[int, int]) -> dict[str, list[float]]:
    """The reference has the same weights, rounded to fp16. The latents are noise with real ones' spread."""
    import diffusers
    import torch

    from compilefast.bench.running.gate import psnr_db
    from compilefast.bench.worker.session import tf32

    vae, loading = diffusers.AutoencoderKL.from_pretrained(
        checkpoint, dtype=torch.float16, low_cpu_mem_usage=False, output_loading_info=True
    )
    if missing := [key for key in loading["missing_keys"] if key.startswith(("decoder", "post_quant"))]:
        raise BadInput(f"{checkpoint} has no weights for {min(missing)}")
    shape = IMAGES, 1, vae.config.latent_channels, size[0] // 8, size[1] // 8
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    latents = (noise / vae.config.scaling_factor).half()

    def images(dtype: torch.dtype) -> list[Any]:
        vae.to(device, dtype)
        with torch.no_grad(), tf32(False):
            decoded = [vae.decode(each.to(device, dtype)).sample.float() for each in latents]
        return [(each / 2 + 0.5).clamp(0, 1).cpu().numpy() for each in decoded]

    exact, eager = images(torch.float32), images(torch.float16)
    compilefast.compile(vae.decoder, strict=True)
    variants = {"eager": eager, "fused": images(torch.float16)}
    return {name: list(map(psnr_db, own, exact)) for name, own in variants.items()}


def read(path: Path) -> Measured:
    try:
        return msgspec.json.decode(read_text(path, "result file", MIB), type=Measured)
    except msgspec.DecodeError as error:
        raise BadInput(f"{path} is not from the decoder command: {error}") from error


def table(measured: Measured) -> Table:
    lines = [[name, *(f"{each:.1f}" for each in own)] for name, own in measured.psnr_db.items()]
    what = "{}, at {}x{}".format(measured.weights, *measured.size)
    title = f"PSNR in dB of fp16 against fp32 on {measured.environment.hardware}: {what}, seeded latents"
    return Table(title, ["variant", *(f"image {index + 1}" for index in range(IMAGES))], lines)
