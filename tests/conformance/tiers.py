"""Which cases run when. `pytest -m exhaustive tests/conformance` runs those that are not named here."""

import pytest

QUICK = {"FluxTransformer2DModel", "AutoencoderKLWan-decode", "T5EncoderModel-masked"}
# One for each way in which a model can surprise us.
DEFAULT = {
    "SD3Transformer2DModel",
    "PixArtTransformer2DModel",
    "Lumina2Transformer2DModel",
    "QwenImageTransformer2DModel",
    "ZImageTransformer2DModel",
    "WanTransformer3DModel",
    "UNet2DConditionModel-adapted",
    "FluxControlNetModel",
    "AutoencoderKL-decode-tiled",
    "AutoencoderKLMagvit-decode",
    "AutoencoderKLLTXVideo-decode-noisy",
    "CLIPTextModel-masked",
    "Qwen3Model",
    "FluxPipeline",
    "WanPipeline-two_experts",
    "KandinskyV22CombinedPipeline",
}


def tiered(cases):
    return [pytest.param(case, id=case.name, marks=_marks(case.name)) for case in cases]


def _marks(name):
    if name in QUICK:
        return []
    return [pytest.mark.slow] if name in DEFAULT else [pytest.mark.slow, pytest.mark.exhaustive]
