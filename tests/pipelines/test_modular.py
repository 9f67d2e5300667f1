import pytest
import torch
from diffusers.modular_pipelines import StableDiffusionXLAutoBlocks

import compilefast
from tests.pipelines.transformers import assert_all_fast
from tests.pipelines.twins import TOLERANCE, distance, tiny


def modular(device):
    pipe = StableDiffusionXLAutoBlocks().init_pipeline()
    pipe.update_components(**{name: part for name, part in tiny("sdxl", device).components.items() if part})
    return pipe


def image(pipe):
    settings = {"height": 48, "width": 64, "num_inference_steps": 3, "output_type": "pt", "output": "images"}
    return pipe(prompt="a fox", generator=torch.Generator().manual_seed(0), **settings)


@pytest.mark.slow
def test_a_modular_pipeline_is_compiled_warmed_up_and_restored(device_with_graphs):
    expected, pipe = image(modular(device_with_graphs)), compilefast.compile(modular(device_with_graphs))
    before = compilefast.stats(compilefast.warmup(pipe, sizes=[(48, 64)]))
    assert distance(image(pipe), expected) < TOLERANCE
    assert_all_fast(pipe)
    after = compilefast.stats(pipe)
    assert after.compiles == before.compiles and after.rewrites["hoist_conditioning"]
    assert after.components.keys() == {"text_encoder", "text_encoder_2", "unet", "vae"}
    assert torch.equal(image(compilefast.restore(pipe)), expected)
