"""Stable Diffusion's own VAE, whose trained activations are far larger than random weights give."""

import os

import huggingface_hub
import pytest

from compilefast.bench.project import decoder

CHECKPOINT = "stabilityai/sd-vae-ft-mse"


@pytest.fixture
def folder():
    """A machine that cannot reach the Hub may name one."""
    if named := os.environ.get("COMPILEFAST_SD_VAE"):
        return named
    try:
        huggingface_hub.hf_hub_download(CHECKPOINT, "config.json")
        return os.path.dirname(
            huggingface_hub.hf_hub_download(CHECKPOINT, "diffusion_pytorch_model.safetensors")
        )
    except OSError:
        pytest.skip(f"{CHECKPOINT} cannot be downloaded")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(512, 512), (328, 776)])
def test_the_fused_decoder_is_as_near_to_fp32_as_eager(folder, size):
    decibels = decoder.measure(folder, "cuda", size)
    for fused, eager in zip(decibels["fused"], decibels["eager"], strict=True):
        assert fused > max(eager - 6, 50)  # 6 dB is twice the error
