"""Pipelines and packages that reach into the UNet."""

import diffusers
import pytest

import compilefast
from tests.pipelines.transformers import assert_all_fast
from tests.pipelines.twins import TOLERANCE, VISIBLE, distance, image, tiny

pytestmark = pytest.mark.slow


def pair(kind, device, **options):
    pipes = [
        kind(**tiny("sd15", device).components, requires_safety_checker=False, **options) for _ in range(2)
    ]
    for pipe in pipes:
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    return pipes[0], compilefast.compile(pipes[1])


def test_perturbed_attention_guidance(device):
    eager, fast = pair(diffusers.StableDiffusionPAGPipeline, device, pag_applied_layers="down")
    expected = [image(eager, pag_scale=scale) for scale in (3, 0)]
    assert distance(*expected) > VISIBLE
    assert max(map(distance, (image(fast, pag_scale=scale) for scale in (3, 0)), expected)) < TOLERANCE
    assert_all_fast(fast.unet)


@pytest.mark.exhaustive
def test_self_attention_guidance(device):
    """Its processor keeps the attention's weights, which a call or two of each image must see anew."""
    eager, fast = pair(diffusers.StableDiffusionSAGPipeline, device)
    for _ in range(2):  # the split finds its way down to that processor
        image(fast, num_inference_steps=8)
    before = compilefast.stats(fast.unet)
    assert distance(image(fast, num_inference_steps=8), image(eager, num_inference_steps=8)) < TOLERANCE
    after = compilefast.stats(fast.unet)
    assert after.compiles == before.compiles
    assert after.calls - before.calls == 16 and after.fast_calls - before.fast_calls >= 14


def test_the_deepcache_package(device):
    helper = pytest.importorskip("DeepCache").DeepCacheSDHelper
    eager, fast = pair(diffusers.StableDiffusionPipeline, device)
    plain = image(eager)
    for pipe in (eager, fast):
        cache = helper(pipe=pipe)
        cache.set_params(cache_interval=3)
        cache.enable()
    assert distance(image(fast), expected := image(eager)) < TOLERANCE < VISIBLE < distance(expected, plain)
    assert_all_fast(fast.unet)
