"""An offloaded model runs as it would without us, and the reason says what is on."""

import pytest
import torch

import compilefast
from tests.pipelines.twins import TOLERANCE, distance, image, tiny


def by_groups(pipe, device, **options):
    pipe.to(device).unet.to("cpu").enable_group_offload(torch.device(device), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"offload_type": "block_level", "num_blocks_per_group": 1},
        {"offload_type": "leaf_level"},
        pytest.param({"offload_type": "leaf_level", "use_stream": True}, marks=pytest.mark.gpu),
    ],
    ids=["blocks", "leaves", "streams"],
)
def test_group_offloading_is_named(options, without_tf32):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    eager, fast = tiny("sd15", device), compilefast.compile(tiny("sd15"))
    by_groups(fast, device, **options)
    for _ in range(2):
        assert distance(image(fast), image(eager)) < TOLERANCE
    reasons = compilefast.stats(fast.unet).fallbacks
    assert reasons and all("offloading" in reason for reason in reasons), reasons
