"""A ControlNet's picture becomes floats on the device, with eager's bits."""

import copy
import inspect

import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

import compilefast
from tests.pipelines.twins import Twins, image, tiny

EVERY_LEVEL = Image.linear_gradient("L")
PICTURE = Image.merge("RGB", [EVERY_LEVEL.rotate(angle) for angle in (0, 90, 180)])


def prepared(pipe, picture=PICTURE, height=None, width=None, dtype=torch.float32):
    return pipe.prepare_image(
        image=picture,
        height=height,
        width=width,
        batch_size=2,
        num_images_per_prompt=1,
        device=pipe.device,
        dtype=dtype,
        do_classifier_free_guidance=True,
    )


def assert_same(pair, *arguments):
    expected, actual = prepared(pair.eager, *arguments), prepared(pair.fast, *arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def test_every_kind_of_picture_gives_the_same_bits(device):
    pair = Twins("controlnet", device)
    pictures = [PICTURE.convert(mode) for mode in ("RGB", "RGBA", "L", "P", "1")]
    for picture in (
        *pictures,
        PICTURE.crop((0, 0, 101, 75)),
        [PICTURE, EVERY_LEVEL],
        torch.rand(1, 3, 16, 16),
    ):
        for size in ((None, None), (72, 40), (75, None)):
            for dtype in (torch.float16, torch.bfloat16, torch.float32):
                assert_same(pair, picture, *size, dtype)


@pytest.mark.parametrize(
    "config", [{"do_normalize": True}, {"do_binarize": True}, {"do_resize": False}, {"resample": "nearest"}]
)
def test_another_processor_is_followed(config):
    pair = Twins("controlnet", "cpu")
    before = prepared(pair.eager, PICTURE, 72, 40)
    settings = {"do_convert_rgb": True, "do_normalize": False} | config
    pair.apply(lambda pipe: setattr(pipe, "control_image_processor", VaeImageProcessor(**settings)))
    assert not torch.equal(prepared(pair.eager, PICTURE, 72, 40), before)
    assert_same(pair, PICTURE, 72, 40)


def test_a_wrapped_processor_still_gets_the_picture():
    def mirror(pipe):
        original = pipe.control_image_processor.preprocess
        pipe.control_image_processor.preprocess = lambda picture, **size: original(
            picture.rotate(180), **size
        )

    pair = Twins("controlnet", "cpu")
    pair.apply(mirror)
    assert_same(pair)


def test_the_host_makes_no_floats_until_restored_or_disabled(monkeypatch):
    calls = []
    original = VaeImageProcessor.pil_to_numpy
    monkeypatch.setattr(VaeImageProcessor, "pil_to_numpy", lambda _, x: calls.append(x) or original(x))
    pipe = compilefast.compile(tiny("controlnet"))
    image(pipe, "controlnet", image=PICTURE)
    assert not calls
    prepared(compilefast.restore(pipe))
    prepared(compilefast.compile(compilefast.compile(pipe), disable=["image_conversion"]))
    assert len(calls) == 2


def test_the_signature_stays():
    pair = Twins("controlnet", "cpu")
    assert inspect.signature(pair.fast.prepare_image) == inspect.signature(pair.eager.prepare_image)


def test_a_copy_of_the_pipeline_outlives_the_original():
    pipe = compilefast.compile(tiny("controlnet"))
    expected, copies = prepared(pipe), [copy.copy(pipe), copy.deepcopy(pipe)]
    del pipe
    assert all(torch.equal(prepared(other), expected) for other in copies)
