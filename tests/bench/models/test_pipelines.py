import numpy as np
import pytest
import safetensors.torch
import torch

import compilefast
from compilefast.bench import models
from compilefast.bench.models import checkpoints, pipelines
from compilefast.bench.models.catalog import MODELS
from compilefast.bench.models.components import build_component
from compilefast.bench.running.gate import psnr_db

PUBLISHED_PARAMETERS = {
    "unet-sd15": 859_520_964,
    "unet-sd21": 865_910_724,
    "unet-sdxl": 2_567_463_684,
    "unet-refiner": 2_259_526_660,
    "controlnet": 361_279_120,
    "clip-l": 123_060_480,
    "clip-h": 340_387_840,
    "clip-g": 694_659_840,
    "vae": 83_653_863,
    "flux": 11_901_408_320,
    "flux-schnell": 11_891_178_560,
    "sd35-medium": 2_243_171_520,
    "pixart": 610_856_096,
    "wan": 1_418_996_800,
    "qwen-image": 20_430_401_088,
    "z-image": 6_154_908_736,
    "vae-flux": 83_819_683,
}
RANDOM_MODELS = [name for name in MODELS if name not in ("cifar10", "own")]


def image_of(model, name, **options):
    return model(**models.call_kwargs(name, tiny=True, **options), output_type="np").images


def tiered(names):
    """SD3.5 computes its table of positions even on the meta device, which takes many seconds."""
    rare = "sd35-medium", "sdxl-turbo", "sdxl-ip-adapter", "sdxl-union"
    return [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in rare)) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(PUBLISHED_PARAMETERS))
def test_full_size_components_have_the_published_parameter_counts(name):
    count = sum(parameter.numel() for parameter in build_component(name, "meta").parameters())
    assert count == PUBLISHED_PARAMETERS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(RANDOM_MODELS))
def test_memory_is_planned_for_the_parameters_that_a_model_has(name):
    pipes = models.pipelines_of(models.build(name, "meta"))
    modules = {
        part for pipe in pipes for part in pipe.components.values() if isinstance(part, torch.nn.Module)
    }
    count = sum(parameter.numel() for module in modules for parameter in module.parameters())
    assert MODELS[name].parameters == pytest.approx(count, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sd21", "controlnet", "sdxl-refiner"])  # these hold all the others' parts
def test_two_builds_give_one_image_and_the_prompt_moves_it(name):
    first = image_of(models.build(name, tiny=True), name)
    torch.manual_seed(1234)
    model = models.build(name, tiny=True)
    assert np.array_equal(first, image_of(model, name))
    assert np.abs(first - image_of(model, name, prompt="something else")).max() > 1e-3


def test_turbo_takes_one_step_from_pure_noise_with_no_guidance():
    pipe, calls = models.build("sdxl-turbo", tiny=True), []
    pipe.unet.register_forward_pre_hook(lambda _, args: calls.append((len(args[0]), int(args[1]))))
    image_of(pipe, "sdxl-turbo", steps=1)
    assert calls == [(1, 999)]


def test_no_parameter_is_constant():
    for name, parameter in build_component("controlnet", tiny=True).named_parameters():
        assert parameter.std() > 0, name


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [("sd15", "PNDMScheduler"), ("sd21", "DDIMScheduler"), ("sdxl", "EulerDiscreteScheduler")],
)
def test_published_means_the_checkpoints_scheduler_and_upcast(name, scheduler):
    published = models.build(name, "meta", tiny=True, scheduler="published")
    assert type(published.scheduler).__name__ == scheduler
    assert published.vae.config.force_upcast
    euler = models.build(name, "meta", tiny=True)
    assert not euler.vae.config.force_upcast
    assert euler.scheduler.config.prediction_type == published.scheduler.config.prediction_type


@pytest.mark.exhaustive  # it downloads
def test_the_trained_model_loads_from_a_single_file(tmp_path, cifar10_checkpoint, monkeypatch):
    monkeypatch.setattr(pipelines, "CIFAR10_CHECKPOINT", cifar10_checkpoint)
    weights = models.build("cifar10").unet.state_dict()
    weights["conv_out.bias"] += 1
    safetensors.torch.save_file(weights, tmp_path / "changed.safetensors")
    assert checkpoints.models_for(str(tmp_path / "changed.safetensors")) == ("cifar10",)
    loaded = models.build("cifar10", checkpoint=str(tmp_path / "changed.safetensors"))
    torch.testing.assert_close(loaded.unet.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_trained_model_gives_eagers_images_through_the_fused_engine(device, cifar10_checkpoint):
    def images(seed):
        return pipe(**models.call_kwargs("cifar10", device, steps=10, seed=seed), output_type="np").images

    dtype, least_db = (torch.float32, 70) if device == "cpu" else (torch.float16, 40)
    pipe = models.build("cifar10", device, dtype, checkpoint=cifar10_checkpoint)
    eager, another = images(0), images(1)
    compilefast.compile(pipe, strict=True)
    assert psnr_db(images(0), eager) > least_db > 25 > psnr_db(another, eager)
    stats = compilefast.stats(pipe)
    assert stats.fast_calls == stats.calls == 10
    assert stats.rewrites["group_norm"] > 0
