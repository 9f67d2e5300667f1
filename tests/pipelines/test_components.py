"""Every module that a pipeline holds is fast, or has its true reason in `stats` and `explain`."""

import logging

import diffusers
import pytest
import torch

import compilefast
from compilefast.api import component_reports
from compilefast.bench import traffic
from compilefast.bench.results import Workload
from tests.pipelines.twins import TOLERANCE, distance, image, tiny


def recordings_of(model):
    (report,) = component_reports(model)
    return report.recordings


def test_each_component_has_its_own_stats():
    pipe = compilefast.compile(tiny("sd15"))
    image(pipe)
    stats = compilefast.stats(pipe)
    assert isinstance(stats, compilefast.Stats)
    assert {name: part.fast_calls for name, part in stats.components.items()} == {
        "unet": 3,
        "text_encoder": 2,
        "vae": 1,
    }
    assert stats.components["unet"] == compilefast.stats(pipe.unet)
    assert stats.components["vae.encoder"].calls == 0
    with pytest.raises(KeyError, match=r"no component 'transformer'; there are: .*unet"):
        stats.components["transformer"]


def test_a_component_under_any_name_is_found_and_restored():
    pipe = tiny("sd15")
    pipe.upscaler = torch.nn.PixelShuffle(2)
    compilefast.compile(pipe).upscaler(torch.ones(1, 4, 1, 1))
    assert compilefast.stats(pipe).components["upscaler"].fast_calls == 1
    assert vars(compilefast.restore(pipe).upscaler).keys() == vars(torch.nn.PixelShuffle(2)).keys()


def test_a_swapped_component_is_reported_and_then_taken_over():
    pipe, eager = compilefast.compile(tiny("sd15")), tiny("sd15")
    image(pipe)
    pipe.unet = tiny("sd15").unet
    for model in (pipe.unet, eager.unet):
        model.conv_out.weight.data.neg_()
    before = compilefast.stats(pipe).components["unet"]
    assert before.fast_calls == 0 and "swapped in" in next(iter(before.fallbacks))
    assert distance(image(pipe), image(eager)) < TOLERANCE
    after = compilefast.stats(pipe).components["unet"]
    assert (after.fast_calls, after.fallbacks) == (3, {})


def test_a_component_that_was_restored_stays_so_and_is_named():
    pipe = compilefast.compile(tiny("sd15"))
    compilefast.restore(pipe.unet)
    image(pipe)
    unet = compilefast.stats(pipe).components["unet"]
    assert unet.fast_calls == 0 and "not compiled" in next(iter(unet.fallbacks))


def test_a_pipeline_built_from_a_compiled_one_names_what_it_adds():
    pipe, net = compilefast.compile(tiny("sd15")), tiny("controlnet").controlnet
    guided = diffusers.StableDiffusionControlNetPipeline.from_pipe(pipe, controlnet=net)
    assert "not compiled" in next(iter(compilefast.stats(guided).components["controlnet"].fallbacks))


def test_a_denoiser_in_eager_warns_once(caplog):
    pipe = compilefast.compile(tiny("sd15"))
    for layer in pipe.unet.modules():
        layer.register_forward_hook(lambda *_: None)
    image(pipe)
    image(pipe, width=48)
    (warning,) = (record.message for record in caplog.records if record.levelno >= logging.WARNING)
    assert "unet falls back: custom Python code" in warning


def test_each_recording_is_logged_with_its_cause_and_seconds(caplog):
    caplog.set_level(logging.INFO, "compilefast")
    pipe = compilefast.compile(tiny("sd15"))
    image(pipe)
    image(pipe, width=48)
    pipe.unet.enable_freeu(0.9, 0.2, 1.2, 1.4)
    image(pipe, width=48)
    first, size, freeu = recordings_of(pipe.unet)
    assert (first.cause, size.cause) == ("the first call", "other arguments (sample)")
    assert freeu.cause.startswith("the module changed (up_blocks.0.")
    assert f"unet was recorded in {size.seconds:.2f} s: other arguments (sample)" in caplog.text
    assert f"{size.seconds:.2f} s: other" in repr(compilefast.explain(pipe))


def test_calls_that_never_recur_stop_being_recorded_until_one_does():
    model = compilefast.compile(torch.nn.Linear(2, 2).requires_grad_(False))
    for rows in range(1, 31):
        model(torch.ones(rows, 2))
    stats = compilefast.stats(model)
    assert stats.compiles == 16 and "a recording of its own" in next(iter(stats.fallbacks))
    for _ in range(5):
        model(torch.ones(99, 2))
    assert compilefast.stats(model).fast_calls == 18


def test_a_server_of_few_steps_stays_fast_through_many_sizes_and_settings():
    model = compilefast.compile(torch.nn.LeakyReLU())
    for request in traffic.endurance(Workload("sd15", 512, 512, 2), traffic.ENDURANCE_REQUESTS):
        model.negative_slope = request.lora / 10
        for _ in range(traffic.ENDURANCE_STEPS):
            model(torch.ones(request.height // 8, request.width // 8))
    stats = compilefast.stats(model)
    assert stats.compiles > 64 and not stats.fallbacks


def test_a_setting_that_changes_at_each_guided_step_stops_being_recorded():
    model = compilefast.compile(torch.nn.LeakyReLU())
    for step in range(50):
        model.negative_slope = step / 100
        for _ in range(2):
            model(torch.ones(2))
    stats = compilefast.stats(model)
    assert stats.compiles < 25 and "negative_slope" in next(iter(stats.fallbacks))
