"""diffusers' caches for transformers skip the same blocks as in eager."""

import diffusers
import pytest
import torch

import compilefast
from tests.pipelines.transformers import assert_all_fast, deepened, latents
from tests.pipelines.twins import TOLERANCE, VISIBLE, distance

STEPS = 6
EVERYWHERE = {"spatial_attention_block_skip_range": 2, "spatial_attention_timestep_skip_range": (-1, 900)}
CACHES = {
    "first block": lambda pipe: diffusers.FirstBlockCacheConfig(threshold=0.6),
    "MagCache": lambda pipe: diffusers.MagCacheConfig(
        threshold=0.5, max_skip_steps=1, num_inference_steps=STEPS, mag_ratios=torch.ones(STEPS)
    ),
    "TaylorSeer": lambda pipe: diffusers.TaylorSeerCacheConfig(
        cache_interval=2, disable_cache_before_step=1, taylor_factors_dtype=torch.float32
    ),
    "broadcast": lambda pipe: diffusers.PyramidAttentionBroadcastConfig(
        **EVERYWHERE, current_timestep_callback=lambda: pipe.current_timestep
    ),
    "FasterCache": lambda pipe: diffusers.FasterCacheConfig(
        **EVERYWHERE,
        is_guidance_distilled=True,
        attention_weight_callback=lambda _: 0.5,
        current_timestep_callback=lambda: pipe.current_timestep,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "cache"), [*(("flux", name) for name in CACHES), ("wan", "first block")])
def test_the_image_is_eagers_with_the_same_cache(model, cache, device_with_graphs):
    eager, fast = (
        deepened(model, device_with_graphs),
        compilefast.compile(deepened(model, device_with_graphs)),
    )
    plain = latents(fast, model, STEPS)
    for pipe in (eager, fast):
        pipe.transformer.enable_cache(CACHES[cache](pipe))
    for prompt in ("a tram", "a fox"):
        expected = latents(eager, model, STEPS, prompt)
        assert distance(latents(fast, model, STEPS, prompt), expected) < TOLERANCE
    assert distance(expected, plain) > VISIBLE
    fast.transformer.disable_cache()
    assert torch.equal(latents(fast, model, STEPS), plain)
    assert_all_fast(fast.transformer)
