"""What we hold on a GPU is bounded, gives way, and goes with its pipeline."""

import diffusers
import pytest
import torch

import compilefast
from compilefast.api import component_reports
from compilefast.bench.models import build, call_kwargs
from tests.pipelines.twins import image, tiny
from tests.runtime.models import memory_capped, release_memory

pytestmark = pytest.mark.gpu


def peak_of(function):
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        result = function()
    return result, torch.cuda.max_memory_reserved()


def test_deleted_pipelines_leave_nothing_behind():
    reserved = []
    for _ in range(20):
        image(compilefast.compile(tiny("sd15", "cuda"), strict=True), num_inference_steps=1)
        release_memory()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


def test_decoding_a_large_image_takes_little_more_memory_than_eager():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    with torch.device("cuda"):
        vae = diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)
    vae.half().eval()
    latents = torch.randn(1, 4, 384, 384, device="cuda", dtype=torch.float16)
    expected, eagers = peak_of(lambda: vae.decode(latents).sample.cpu().float())
    compilefast.compile(vae, strict=True)
    for _ in range(2):
        found, ours = peak_of(lambda: vae.decode(latents).sample.cpu().float())
        print(f"peak in GiB: eager {eagers / 2**30:.2f}, fused {ours / 2**30:.2f}")
        assert (found - expected).norm() < 0.01 * expected.norm()
        assert ours <= 1.10 * eagers


def test_a_full_card_makes_the_budget_step_down():
    """Memory that someone else holds is no part of the rule, and is found out only by running short."""
    pipe = build("sd15", device="cuda", dtype=torch.float16)

    def latents():
        return pipe(**call_kwargs("sd15", device="cuda", steps=3) | {"output_type": "latent"}).images.float()

    expected, _ = peak_of(latents)
    others = torch.empty(2**33, dtype=torch.uint8, device="cuda")
    _, eagers = peak_of(latents)
    compilefast.compile(pipe, strict=True)
    with memory_capped(eagers + 2**29):
        for _ in range(2):
            assert (latents() - expected).norm() < 0.02 * expected.norm()
    del others
    (unet,) = (report for report in component_reports(pipe) if report.name == "unet")
    assert unet.stats.fast_calls == 6
    assert any("memory ran out" in note for note in unet.notes)
