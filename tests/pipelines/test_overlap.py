"""The UNet's encoder runs beside the ControlNet, but only where its inputs are proven to be ready."""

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
