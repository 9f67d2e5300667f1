"""The convolution's kernels and those for moments, compiled for Hopper, and the choice among them."""

import re
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from compilefast.ops import dispatch
from compilefast.ops.conv import conv_plan
from compilefast.ops.conv.conv_plan import Problem
from compilefast.ops.norm.moments import measure
from compilefast.ops.norm.normalize import normalize
from tests.ops.cases import Draw
from tests.ops.conv import cases as conv_cases
from tests.ops.offline import CARDS, compiling_for, resources

DRAW = Draw("meta", torch.float16)


def variants(images, side):
    """What these calls launch, by all that tells one compilation from another."""
    shape, found = (images, side, side, 320), set()

    def note(kernel, grid, device, *args, **options):
        kinds = (getattr(arg, "dtype", None) or str(getattr(arg, "block_shape", type(arg))) for arg in args)
        found.add((kernel.fn.__name__, *kinds, *options.items()))

    with compiling_for(90), mock.patch.object(dispatch, "launch", note):
        conv_cases.conv_call(DRAW, shape, 320, add=(640, 320))()
        conv_cases.conv_call(DRAW, shape, 1280, add="shift")()
        conv_cases.conv_call(DRAW, shape, 512, zoom=2)()
        conv_cases.stored_conv_call(DRAW, shape, 1280)()
        conv_cases.moments_norm_call(DRAW, shape, tail=640)()
        conv_cases.winograd_moments_call(DRAW, shape)()
    return found


def test_the_first_size_compiles_all_that_any_size_needs():
    with dispatch.launches_diverted(print):
        precompiled = variants(2, 64)
    sizes = [(images, side) for images in (1, 2, 3, 8) for side in (1, 8, 13, 16, 64, 128, 500)]
    assert set.union(*(variants(*size) for size in sizes)) == precompiled


def test_each_fits_the_card_and_waits_for_its_inputs():
    with compiling_for(90) as kernels:
        conv_cases.conv_call(DRAW, (2, 8, 8, 320), 320, tile=0, split=2)()
        conv_cases.fp8_conv_call(DRAW, (2, 8, 8, 320), 320, tile=2)()
    for kernel in kernels:
        ptx = kernel.asm["ptx"]
        assert kernel.metadata.shared <= CARDS[90].shared_memory and resources(kernel)[1] <= 64
        assert ptx.index("griddepcontrol.wait") < re.search(r"ld\.global|st\.global|cp\.async", ptx).start()
        if kernel.name == "conv_kernel":
            products = re.findall(r"warp_group_dot .*", kernel.asm["ttgir"])
            assert products and not any("dot_op" in product for product in products)  # None from registers.


@pytest.mark.parametrize(
    ("images", "side", "width", "expected"),
    [
        (2, 8, 1280, (1, 6)),
        (2, 16, 1280, (0, 6)),
        (2, 128, 320, (2, 1)),
        (1, 512, 256, (0, 1)),
        (2, 32, 1280, None),
    ],
)
def test_the_plan_is_the_one_that_measured_fastest(images, side, width, expected):
    plan = conv_plan.choose_plan(Problem(images, side, side, width, 1, 9 * width // 64), 132, or_cudnn=True)
    assert (plan and (conv_plan.TILES.index(plan.tile), plan.split)) == expected


@pytest.mark.parametrize(
    ("side", "channels", "launches"), [(16, 1280, 1), (32, 640, 1), (64, 640, 2), (16, 960, 2)]
)
def test_a_small_map_with_groups_of_whole_quads_is_normalised_in_one_launch(side, channels, launches):
    x, vector = DRAW(2, side, side, channels), DRAW(channels)
    with compiling_for(90), mock.patch.object(dispatch, "launch") as launch:
        normalize(*measure(x), None, None, vector, vector, 32, 1e-5, True)
    assert launch.call_count == 1 + launches
