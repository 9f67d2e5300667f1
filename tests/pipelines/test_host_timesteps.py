"""PNDM and DDIM get their timesteps on the host, and nothing else about them changes."""

import copy
import inspect
import pickle

import diffusers
import pytest
import torch

import compilefast
from compilefast.pipelines.host_timesteps import expect_step
from tests.pipelines.twins import TOLERANCE, VISIBLE, distance, image, tiny

SCHEDULERS = pytest.mark.parametrize("kind", [diffusers.PNDMScheduler, diffusers.DDIMScheduler])


def compiled_with(kind, device="cpu", model="sd15", **options):
    """The scheduler is swapped in after `compile`, as people do."""
    pipe = compilefast.compile(tiny(model, device), **options)
    pipe.scheduler = kind.from_config(pipe.scheduler.config)
    return pipe


@SCHEDULERS
@pytest.mark.slow
def test_the_image_keeps_its_bits(kind, device):
    fast, plain = compiled_with(kind, device), compiled_with(kind, device, disable=["host_timesteps"])
    assert torch.equal(image(fast, eta=0.5), image(plain, eta=0.5))
    assert "step" in vars(fast.scheduler) and "step" not in vars(plain.scheduler)
    assert inspect.signature(fast.scheduler.step) == inspect.signature(plain.scheduler.step)
    assert vars(compilefast.restore(fast).scheduler).keys() == vars(plain.scheduler).keys()


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["sd15", "controlnet", "sdxl"])
@pytest.mark.parametrize("name", ["PNDM", "DDIM", "EulerDiscrete"])
def test_no_step_after_the_first_waits_for_the_gpu(name, model):
    def watch(pipe, step, timestep, tensors):
        torch.cuda.set_sync_debug_mode("error" if step < pipe.num_timesteps - 1 else "default")
        return tensors

    pipe = compiled_with(getattr(diffusers, f"{name}Scheduler"), "cuda", model, strict=True)
    expected = image(pipe, model)
    try:
        assert torch.equal(image(pipe, model, callback_on_step_end=watch), expected)
        if name != "EulerDiscrete":
            compilefast.compile(pipe, disable=["host_timesteps"])
            image(pipe, model)
            with pytest.raises(RuntimeError, match="synchroniz"):
                image(pipe, model, callback_on_step_end=watch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_copy_of_the_scheduler_steps_itself(clone):
    scheduler = diffusers.PNDMScheduler()
    scheduler.set_timesteps(4)
    expect_step(scheduler, scheduler.timesteps[0])
    assert "step" in vars(scheduler)
    other = clone(scheduler)
    other.step(torch.ones(3), other.timesteps[0], torch.ones(3))
    assert (scheduler.counter, other.counter) == (0, 1)


def test_a_timestep_that_is_edited_is_followed(device, monkeypatch):
    monkeypatch.setattr(diffusers.DDIMScheduler, "step", lambda self, output, timestep, sample: timestep)
    scheduler = diffusers.DDIMScheduler()
    scheduler.set_timesteps(4, device)
    seen = []
    for index, timestep in enumerate(scheduler.timesteps):
        if index == 1:
            timestep -= 1
        expect_step(scheduler, timestep)
        if index == 2:
            timestep -= 2
        seen.append(scheduler.step(None, timestep, None))
    assert [timestep.item() for timestep in seen] == [750, 499, 248, 0]
    assert seen[3].is_cpu


@SCHEDULERS
def test_timesteps_edited_in_inference_mode(kind, device):
    def shift(pipe, step, timestep, tensors):
        pipe.scheduler.timesteps[step + 1 :] //= 2
        return tensors

    fast, eager = compiled_with(kind, device), compilefast.restore(compiled_with(kind, device))
    with torch.inference_mode():
        images = [image(pipe, callback_on_step_end=shift) for pipe in (fast, eager)]
        assert distance(images[1], image(eager)) > VISIBLE
    assert distance(*images) < TOLERANCE


def test_a_step_that_the_user_replaced_is_left_alone():
    scheduler = diffusers.DDIMScheduler()
    scheduler.step = print
    expect_step(scheduler, scheduler.timesteps[0])
    assert scheduler.step is print
