"""Each pass fires, keeps the numbers (`compiled` checks them), and leaves a near miss alone."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.helpers import matches, randn, step_ops

IMAGE = (2, 8, 5, 7)


def test_channels_last_carries_the_ops_between_convolutions():
    def function(w, v, x):
        hidden = F.conv2d(x, w, padding=1)
        return F.conv2d(torch.cat([hidden.tanh() * x, hidden], dim=1), v, stride=2, groups=2)

    ops = step_ops(function, randn((8, 8, 3, 3), (6, 8, 3, 3)), randn(IMAGE))
    assert ops == {"conv": 2, "tanh": 1, "mul": 1, "cat": 1}


def test_channels_last_keeps_views_and_broadcasts_right():
    def function(w, row, x):
        hidden = F.conv2d(x, w, padding=1)
        return (hidden + row).view(2, -1), torch.cat([hidden, x], dim=2), hidden.view(2, 8, 35).softmax(-1)

    assert matches("channels_last", function, randn((8, 8, 3, 3), (7,)), randn(IMAGE)) == 1


def test_channels_last_leaves_an_unbatched_convolution_alone():
    assert matches("channels_last", lambda w, x: F.conv2d(x, w), randn((8, 8, 3, 3)), randn(IMAGE[1:])) == 0


def test_conv1x1_as_gemm():
    assert step_ops(lambda w, b, x: F.conv2d(x, w, b), randn((6, 8, 1, 1), (6,)), randn(IMAGE)) == {
        "linear": 1
    }


@pytest.mark.parametrize("change", [{"stride": 2}, {"padding": 1}, {"groups": 2}])
def test_conv1x1_near_miss(change):
    weights = randn((6, 8 // change.get("groups", 1), 1, 1))
    assert matches("conv1x1_as_gemm", lambda w, x: F.conv2d(x, w, **change), weights, randn(IMAGE)) == 0


def upsampled(w, b, x, padding=1, **resize):
    return F.conv2d(F.interpolate(x, **resize), w, b, padding=padding)


@pytest.mark.parametrize("resize", [{"scale_factor": 2.0}, {"size": (66, 70)}])
def test_upsample_conv(resize):
    ops = step_ops(lambda *args: upsampled(*args, **resize), randn((6, 4, 3, 3), (6,)), randn((2, 4, 33, 35)))
    assert ops == {"conv": 1, "interleave_phases": 1}


@pytest.mark.parametrize(
    ("side", "options"),
    [
        (4, {"scale_factor": 2.0}),
        (33, {"size": (65, 66)}),
        (33, {"scale_factor": 2.02}),
        (33, {"scale_factor": 2.0, "mode": "bilinear"}),
        (33, {"scale_factor": 2.0, "padding": 0}),
    ],
)
def test_upsample_conv_near_miss(side, options):
    weights, inputs = randn((6, 4, 3, 3), (6,)), randn((2, 4, side, side))
    assert matches("upsample_conv", lambda *args: upsampled(*args, **options), weights, inputs) == 0


def test_group_norm_takes_bias_time_embedding_and_silu():
    def function(w, b, scale, offset, x, time):
        hidden = F.conv2d(x, w, b, padding=1) + time[:, :, None, None]
        return F.silu(F.group_norm(hidden, 2, scale, offset, 1e-3))

    ops = step_ops(function, randn((8, 8, 3, 3), (8,), (8,), (8,)), randn(IMAGE, (2, 8)))
    assert ops == {"conv": 1, "group_norm": 1}


def test_group_norm_takes_the_residual_and_the_skip_concatenation():
    def function(w, b, scale, offset, x, skip):
        total = torch.cat([x + F.conv2d(x, w, b, padding=1), skip], dim=1)
        return F.silu(F.group_norm(total, 4, scale, offset)), total

    ops = step_ops(function, randn((8, 8, 3, 3), (8,), (12,), (12,)), randn(IMAGE, (2, 4, 5, 7)))
    assert ops == {"conv": 1, "skip_group_norm": 1}


def test_group_norm_leaves_a_spatial_add_and_a_shared_silu_alone():
    def function(w, x, pixels):
        normed = F.group_norm(F.conv2d(x, w, padding=1) + pixels, 2)
        return F.silu(normed), normed

    ops = step_ops(function, randn((8, 8, 3, 3)), randn(IMAGE, (2, 1, 5, 7)))
    assert ops == {"conv": 1, "add": 1, "group_norm": 1, "silu": 1}
