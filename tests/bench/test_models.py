import numpy as np
import pytest
import safetensors.torch
import torch

import compilefast
from compilefast.bench import models
from compilefast.bench.catalog import MODELS
from compilefast.bench.components import build_component
from compilefast.bench.running.accuracy import psnr_db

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
}
RANDOM_MODELS = [name for name in MODELS if name != "cifar10"]


def image_of(model, name, **options):
    return model(**models.call_kwargs(name, tiny=True, **options), output_type="np").images


@pytest.mark.parametrize(("name", "count"), PUBLISHED_PARAMETERS.items())
def test_full_size_components_have_the_published_parameter_counts(name, count):
    assert sum(parameter.numel() for parameter in build_component(name, "meta").parameters()) == count


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_memory_is_planned_for_the_parameters_that_a_model_has(name):
    pipes = models.pipelines_of(models.build(name, "meta"))
    modules = {
        part for pipe in pipes for part in pipe.components.values() if isinstance(part, torch.nn.Module)
    }
    count = sum(parameter.numel() for module in modules for parameter in module.parameters())
    assert MODELS[name].parameters == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_two_builds_give_one_image_and_the_prompt_moves_it(name):
    first = image_of(models.build(name, tiny=True), name)
    torch.manual_seed(1234)
    model = models.build(name, tiny=True)
    assert np.array_equal(first, image_of(model, name))
    assert np.abs(first - image_of(model, name, prompt="something else")).max() > 1e-3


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


@pytest.mark.parametrize("name", ["sd15", "controlnet", "sdxl-refiner"])
def test_checkpoint_folders_give_the_saved_model(name, tmp_path):
    model = models.build(name, tiny=True)
    base = models.build("sd15", tiny=True) if name == "controlnet" else models.pipelines_of(model)[0]
    base.save_pretrained(tmp_path / "first")
    second = getattr(model, "controlnet", None) or getattr(model, "refiner", None)
    if second is not None:
        second.save_pretrained(tmp_path / "second")
    loaded = models.build(
        name, checkpoint=str(tmp_path / "first"), second_checkpoint=str(tmp_path / "second")
    )
    np.testing.assert_allclose(image_of(loaded, name), image_of(model, name), atol=1e-4)


def test_the_trained_model_loads_from_a_single_file(tmp_path):
    weights = models.build("cifar10").unet.state_dict()
    weights["conv_out.bias"] += 1
    safetensors.torch.save_file(weights, tmp_path / "changed.safetensors")
    loaded = models.build("cifar10", checkpoint=str(tmp_path / "changed.safetensors"))
    torch.testing.assert_close(loaded.unet.state_dict(), weights, rtol=0, atol=0)


def test_a_checkpoint_is_loaded_in_the_dtype_asked_for(tmp_path):
    models.build("sd15", tiny=True).save_pretrained(tmp_path)
    pipe = models.build("sd15", dtype=torch.bfloat16, checkpoint=str(tmp_path))
    assert {pipe.unet.dtype, pipe.vae.dtype, pipe.text_encoder.dtype} == {torch.bfloat16}
    assert models.build("cifar10", dtype=torch.float16).unet.dtype == torch.float16


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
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
