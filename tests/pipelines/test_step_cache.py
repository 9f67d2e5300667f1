"""`step_cache` against its plain statement: a hook that gives the last resnet an earlier step's features."""

import threading

import diffusers
import pytest
import torch
from peft import LoraConfig

import compilefast
from compilefast.graph.stages import Depth
from compilefast.runtime.execution import Execution
from tests.pipelines.transformers import notes_of
from tests.pipelines.twins import TOLERANCE, VISIBLE, distance, image, tiny


def by_hand(pipe, model, every, **changes):
    calls, kept, skip_channels = [], [], pipe.unet.conv_in.out_channels

    def reuse(resnet, args):
        joined, *rest = args
        if len(calls) % every == 0:
            kept[:] = [joined[:, :-skip_channels]]
        calls.append(1)
        return torch.cat([kept[0], joined[:, -skip_channels:]], 1), *rest

    with pipe.unet.up_blocks[-1].resnets[-1].register_forward_pre_hook(reuse):
        return image(pipe, model, **changes)


def with_heun(pipe):
    pipe.scheduler = diffusers.HeunDiscreteScheduler.from_config(pipe.scheduler.config)


def with_lora(pipe):
    torch.manual_seed(0)
    pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["to_q", "conv1"], init_lora_weights=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "prepare"),
    [("sd15", None), ("sdxl", None), ("controlnet", None), ("sd15", with_heun), ("sd15", with_lora)],
)
def test_the_deep_features_are_those_of_every_third_step(model, prepare, device_with_graphs):
    eager, fast = tiny(model, device_with_graphs), tiny(model, device_with_graphs)
    for pipe in (eager, fast) if prepare else ():
        prepare(pipe)
    compilefast.compile(fast, step_cache=3, strict=True)
    for prompt in ("a fox", "a tram"):  # five steps, so that a count that ran on would show
        expected = by_hand(eager, model, 3, num_inference_steps=5, prompt=prompt)
        assert distance(image(fast, model, num_inference_steps=5, prompt=prompt), expected) < TOLERANCE
    assert distance(image(eager, model, num_inference_steps=5, prompt=prompt), expected) > VISIBLE
    assert "step_cache=3" in notes_of(fast.unet)


def test_a_cached_step_runs_little_of_the_model(monkeypatch):
    sizes, launch = [], Execution._launch

    def counted(self, tensors, segment):
        sizes.append((segment.label.depth, len(segment.routine._calls)))
        return launch(self, tensors, segment)

    pipe = compilefast.compile(tiny("sd15"), step_cache=2)
    monkeypatch.setattr(Execution, "_launch", counted)
    image(pipe, num_inference_steps=4, output_type="latent")
    deep, after = ([size for depth, size in sizes if depth is which] for which in (Depth.DEEP, Depth.AFTER))
    assert (len(deep), len(after)) == (2, 4) and deep[0] > 3 * after[0]


@pytest.mark.slow
def test_threads_that_take_turns_keep_their_own_features(device_with_graphs):
    pipe, results = compilefast.compile(tiny("sd15", device_with_graphs), step_cache=3), {}
    prompts, barrier = ("a fox", "a tram"), threading.Barrier(2, timeout=60)
    expected = [image(pipe, prompt=prompt) for prompt in prompts]

    def work(prompt):
        own = type(pipe)(
            **tiny("sd15", pipe.device).components | {"unet": pipe.unet}, requires_safety_checker=False
        )
        results[prompt] = image(own, prompt=prompt, callback_on_step_end=lambda *_: (barrier.wait(), {})[1])

    threads = [threading.Thread(target=work, args=(prompt,)) for prompt in prompts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert max(map(distance, map(results.get, prompts), expected)) < TOLERANCE


def test_an_image_that_was_cut_short_leaves_nothing():
    def stop(*_):
        raise KeyError

    pipe = compilefast.compile(tiny("sd15"), step_cache=3)
    expected = image(pipe)
    with pytest.raises(KeyError):
        image(pipe, prompt="another", callback_on_step_end=stop)
    assert torch.equal(image(pipe), expected)


@torch.no_grad()
def test_a_loop_of_ones_own_never_takes_the_other_prompts_features():
    eager, fast = tiny("sd15").unet, compilefast.compile(tiny("sd15").unet, step_cache=2)
    sample, prompts = torch.randn(1, 4, 8, 8), torch.randn(2, 1, 7, 32)
    for timestep in torch.tensor([900, 800, 700]):
        for prompt in prompts:
            assert (
                distance(fast(sample, timestep, prompt).sample, eager(sample, timestep, prompt).sample)
                < TOLERANCE
            )


def test_it_says_that_it_is_off_under_layerwise_casting():
    pipe = compilefast.compile(tiny("sd15"), step_cache=3)
    pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    image(pipe, output_type="latent")
    assert "step_cache is off" in notes_of(pipe.unet) and "changes the image" not in notes_of(pipe.unet)


def test_a_unet_that_is_split_runs_in_full_and_says_so(caplog):
    pipe = compilefast.compile(tiny("sd15"), step_cache=3)
    pipe.unet.mid_block.register_forward_hook(lambda *_: None)
    assert distance(image(pipe), image(tiny("sd15"))) < TOLERANCE
    assert sum("step_cache is off" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("flux", {"step_cache": 3}, "enable_cache"),
        ("sd15", {"step_cache": 0}, "whole number"),
        ("sd15", {"step_cache": True}, "whole number"),
        ("sd15", {"step_cache": 2, "engine": "inductor"}, "fused"),
    ],
)
def test_what_cannot_be_cached_is_refused(model, options, words):
    with pytest.raises(ValueError, match=words):
        compilefast.compile(tiny(model), **options)
