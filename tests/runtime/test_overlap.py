"""The UNet's encoder runs beside the ControlNet, but only where its inputs are proven to be ready."""

import sys

import pytest
import torch

import compilefast
from compilefast.runtime import execution
from tests.pipelines.twins import TOLERANCE, Twins, distance, image, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_tf32")]


@pytest.fixture
def overlaps(monkeypatch):
    """The steps that overlapped, as their events."""
    found, find_mark = [], execution.find_mark

    def watched(*args):
        event = find_mark(*args)
        found.extend([event] if event else [])
        return event

    monkeypatch.setattr(execution, "find_mark", watched)
    return found


def test_overlapping_steps_give_the_same_bits(overlaps):
    serial = compilefast.compile(tiny("controlnet", "cuda"), disable=["overlap_controlnet"], strict=True)
    expected = image(serial, "controlnet", num_inference_steps=12)
    assert not overlaps
    pipe = compilefast.compile(tiny("controlnet", "cuda"), strict=True)
    for _ in range(3):
        overlaps.clear()
        assert torch.equal(image(pipe, "controlnet", num_inference_steps=12), expected)
    assert len(overlaps) == 11


def test_the_marks_are_left_on_the_models_device(monkeypatch):
    """With one GPU, the current device is always right. So this checks that it is never relied on."""
    asked, current_stream = [], torch.cuda.current_stream

    def watched(device=None):
        if sys._getframe(1).f_globals["__name__"] == "compilefast.runtime.overlap":
            asked.append(device)
        return current_stream(device)

    monkeypatch.setattr(torch.cuda, "current_stream", watched)
    pipe = compilefast.compile(tiny("controlnet", "cuda"), strict=True)
    image(pipe, "controlnet")
    assert set(asked) == {pipe.device}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_pipeline_on_another_than_the_current_device(overlaps):
    Twins("controlnet", "cuda:1").check()
    assert overlaps


@pytest.mark.parametrize(
    ("between", "expected_overlaps"),
    [(lambda x: x, 4), (lambda x: x.mul_(2), 0), (lambda x: x * 2, 0)],
    ids=["untouched", "written", "replaced"],
)
def test_a_latent_that_changes_between_the_two_models(overlaps, between, expected_overlaps):
    pair = Twins("controlnet", "cuda")
    start, context, control = (
        torch.randn(s, device="cuda") for s in ((2, 4, 8, 8), (2, 77, 32), (2, 3, 64, 64))
    )

    @torch.no_grad()
    def loop(pipe):
        sample = start.clone()
        for timestep in torch.arange(6, device="cuda"):
            down, mid = pipe.controlnet(sample, timestep, context, control, return_dict=False)
            torch.cuda._sleep(10**7)  # an encoder that did not wait would be done by now
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
            sample = pipe.unet(between(sample), timestep, context, **residuals).sample
        return sample

    assert distance(loop(pair.fast), loop(pair.eager)) < TOLERANCE
    assert len(overlaps) == expected_overlaps
