"""A story is a generator of what a user sees. It is told twice: in eager, and with compilefast."""

import diffusers
import torch
from diffusers.models.attention_processor import Attention

import compilefast
from tests.conformance.likeness import differences


def tell(story):
    """`story(accelerate)` must yield the same either way. Returns the stats of what it accelerated last."""
    targets = []

    def accelerate(target, **options):
        targets.append(compilefast.compile(target, **options))
        return target

    seen = []
    for way in (lambda target, **_: target, accelerate):
        torch.manual_seed(0)
        with torch.no_grad():
            seen.append(list(story(way)))
    assert seen[0] and not differences(seen[1], seen[0])
    return compilefast.stats(targets[-1])


def unet(**changes):
    config = {
        "block_out_channels": (16, 16),
        "norm_num_groups": 4,
        "layers_per_block": 1,
        "cross_attention_dim": 8,
        "attention_head_dim": 2,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "mid_block_type": None,
    }
    return diffusers.UNet2DConditionModel(**config | changes).eval()


def step(model, **more):
    draw = {"generator": torch.Generator().manual_seed(1)}
    return model(torch.randn(1, 4, 4, 4, **draw), 500, torch.randn(1, 3, 8, **draw), **more).sample


def attention():
    return Attention(8, heads=2, dim_head=4).eval()
