"""Whole tiny pipelines of every kind, in every dtype."""

import copy

import diffusers
import pytest
import torch
from PIL import Image

import compilefast
from compilefast.api import component_reports
from compilefast.bench.models import build, call_kwargs
from compilefast.bench.models.components import build_component
from compilefast.passes import PASS_NAMES
from tests.pipelines.transformers import latents
from tests.pipelines.twins import TOLERANCE, Twins, distance, image, tiny

PICTURE = Image.linear_gradient("L").resize((64, 64)).convert("RGB")


@pytest.mark.parametrize("model", ["sd15", "sd21", "controlnet", "sdxl"])
def test_text_to_image(twins, model):
    pair = twins(model)
    pair.check_changes({"prompt": "another prompt"})
    used = {report.name for report in component_reports(pair.fast) if report.stats.fast_calls}
    assert used >= {"text_encoder", "unet", "vae.decoder"}
    assert ("controlnet" in used, "text_encoder_2" in used) == (model == "controlnet", model == "sdxl")


@pytest.mark.parametrize("model", ["sd15", "sdxl"])
@pytest.mark.parametrize("task", ["Image2Image", "Inpainting"])
@pytest.mark.slow
def test_image_to_image(twins, model, task):
    pair = twins(model, convert=getattr(diffusers, f"AutoPipelineFor{task}").from_pipe)
    mask = {"mask_image": PICTURE.convert("L")} if task == "Inpainting" else {}
    pair.check_changes({"image": PICTURE.rotate(90)}, image=PICTURE, strength=0.7, **mask)
    assert next(r for r in component_reports(pair.fast) if r.name == "vae.encoder").stats.fast_calls >= 3


def test_base_and_refiner_share_components(device):
    eager, fast = (build("sdxl-refiner", device, tiny=True) for _ in range(2))
    compilefast.compile(fast.base, strict=True)
    compilefast.compile(fast.refiner, strict=True)
    images = [
        model(**call_kwargs("sdxl-refiner", tiny=True), output_type="pt").images for model in (eager, fast)
    ]
    assert distance(*images) < TOLERANCE
    shared = next(r for r in component_reports(fast.refiner) if r.name == "text_encoder_2")
    assert (shared.stats.fast_calls, shared.stats.compiles) == (3, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_half_precision_errs_at_most_twice_as_much_as_eager(device, dtype):
    eager = tiny("controlnet", device).to(dtype=dtype, silence_dtype_warnings=True)
    fast = compilefast.compile(
        tiny("controlnet", device).to(dtype=dtype, silence_dtype_warnings=True), strict=True
    )
    latents = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    images = [image(pipe, "controlnet", latents=latents).float() for pipe in (eager, fast)]
    exact = image(eager.to(dtype=torch.float32), "controlnet", latents=latents.float())
    assert (images[1] - exact).norm() <= 2 * (images[0] - exact).norm()


@pytest.mark.slow
def test_autocast(device):
    eager, fast = tiny("sd15", device), compilefast.compile(tiny("sd15", device), strict=True)
    exact = image(fast)
    with torch.autocast(device, torch.bfloat16):
        images = [image(pipe).float() for pipe in (eager, fast, fast)]
    assert 0.2 < (images[1] - exact).norm() / (images[0] - exact).norm() <= 2
    assert torch.equal(images[1], images[2])


OF_TRANSFORMERS = "gelu_gemm", "norm_rope", "modulated_norm", "gated_residual", "joint_projections"
# These fire on neither tiny model.
ELSEWHERE = "low_rank", "swiglu", "joined_linear", "library_attention", "fp8_blocks", "batch_modulation"


@pytest.mark.parametrize("name", [name for name in PASS_NAMES if name not in (*OF_TRANSFORMERS, *ELSEWHERE)])
@pytest.mark.slow
def test_any_pass_can_be_disabled(name):
    pair = Twins("sd15", "cpu", disable=[name])
    pair.check(output_type="latent", guidance_scale=1.0, num_inference_steps=2)
    assert name not in pair.stats.rewrites


@pytest.mark.parametrize("name", OF_TRANSFORMERS)
@pytest.mark.slow
def test_a_transformers_pass_can_be_disabled(name):
    pair = Twins("flux", "cpu", disable=[name])
    pair.check(run=latents, steps=2)
    assert name not in pair.stats.rewrites


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("denormalize", [None, [True, True], [True, False]])
@pytest.mark.slow
def test_image_conversion_gives_the_same_bytes(device, dtype, denormalize):
    pair = Twins("sd15", device)
    decoded = torch.randn(2, 3, 40, 56, device=device).to(dtype)
    expected, actual = (
        p.image_processor.postprocess(decoded, "pil", denormalize) for p in (pair.eager, pair.fast)
    )
    assert actual == expected
    assert "postprocess" in vars(pair.fast.image_processor)
    assert "postprocess" not in vars(compilefast.restore(pair.fast).image_processor)


@pytest.mark.slow
def test_sizes_batches_guidance_and_long_prompts(twins):
    pair = twins("sd15")
    embeddings = torch.randn(2, 1, 154, 32, generator=torch.Generator().manual_seed(0)).to(pair.device)
    long_prompt = {"prompt": None, "prompt_embeds": embeddings[0], "negative_prompt_embeds": embeddings[1]}
    requests = [
        {"height": 72, "width": 40},
        {"num_images_per_prompt": 3},
        {"guidance_scale": 1.0},
        long_prompt,
    ]
    pair.check_changes(*requests)
    before = pair.stats
    for request in reversed(requests):
        pair.check(**request)
    if pair.is_fused:
        assert (pair.stats.compiles, pair.stats.captures) == (before.compiles, before.captures)


def test_a_prompt_of_three_chunks(twins):
    pair = twins("sd15")
    positive, negative = torch.randn(2, 1, 231, 32, generator=torch.Generator().manual_seed(0)).to(
        pair.device
    )
    pair.check_changes({"prompt": None, "prompt_embeds": positive, "negative_prompt_embeds": negative})


def test_max_graphs_evicts_the_least_recently_used(device):
    pair = Twins("sd15", device, max_graphs=2)
    compiles = []
    for width in (32, 40, 32, 48, 32, 40):
        pair.check(width=width)
        compiles.append(compilefast.stats(pair.fast.unet).compiles)
    assert compiles == [1, 2, 2, 3, 3, 4]


def test_a_large_batch_is_decoded_in_slices(twins, monkeypatch):
    monkeypatch.setattr("compilefast.pipelines.roles._PIXELS_PER_VAE_PASS", 2 * 64 * 64)
    pair = twins("sd15")
    pair.check(num_images_per_prompt=3)
    assert compilefast.stats(pair.fast.vae).compiles == 2  # a pass of two images, and one of one


@pytest.mark.gpu
def test_eight_1024_px_images_decode(request):
    vae = build_component("vae", "cuda", torch.float16)
    latents = torch.randn(8, 4, 128, 128, device="cuda", dtype=torch.float16)
    with torch.no_grad():
        alone = [vae.decode(latents[index, None]).sample for index in (0, 7)]
        exact = [copy.deepcopy(vae).float().decode(latents[index, None].float()).sample for index in (0, 7)]
        compilefast.compile(vae, strict=True, engine=request.config.getoption("--engine"))
        images = vae.decode(latents).sample
    assert images.shape == (8, 3, 1024, 1024)
    for index, eager, truth in zip((0, 7), alone, exact, strict=True):
        assert (images[index] - truth).norm() <= 2 * (eager - truth).norm()


@pytest.mark.parametrize(
    "name", ["PNDM", "DDIM", "DPMSolverMultistep", "UniPCMultistep", "HeunDiscrete", "LCM"]
)
@pytest.mark.slow
def test_schedulers(twins, name):
    def switch(pipe, name=name):
        pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config)

    pair = twins("sd15")
    config = pair.eager.scheduler.config
    euler = diffusers.EulerDiscreteScheduler
    pair.check_changes(switch, undo=lambda pipe: setattr(pipe, "scheduler", euler.from_config(config)))
