"""The convolution with an epilogue, GroupNorm from moments, and both in FP8."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from compilefast.graph.nodes import Stage
from compilefast.graph.record import record
from compilefast.ops.dispatch import Card
from compilefast.options import Options
from compilefast.runtime.program import build_program
from tests.passes.helpers import compiled, matches, randn, step_ops

WIDTH = 64
IMAGE = (2, WIDTH, 5, 7)
CONV = ((WIDTH, WIDTH, 3, 3), (WIDTH,))
NORM = ((WIDTH,), (WIDTH,))


def conv(x, w, b, **geometry):
    return F.conv2d(x, w, b, **{"padding": 1} | geometry)


@pytest.mark.parametrize("other", [(2, WIDTH, 1, 1), (1, WIDTH, 1, 1), IMAGE])
def test_conv_gemm_takes_a_time_embedding_or_a_residual(other):
    ops = step_ops(lambda w, b, x, y: y + conv(x, w, b), randn(*CONV), randn(IMAGE, other))
    assert ops == {"conv_gemm": 1}


def test_conv_gemm_leaves_a_spatial_add_and_a_shared_result_alone():
    def function(w, b, x, pixels):
        shared = conv(x, w, b)
        return shared, shared + x, conv(shared, w, b) + pixels

    assert step_ops(function, randn(*CONV), randn(IMAGE, (2, 1, 5, 7))) == {"conv_gemm": 2, "add": 2}


@pytest.mark.parametrize("change", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}])
def test_conv_gemm_near_miss(change):
    weights = randn((WIDTH, WIDTH // change.get("groups", 1), 3, 3), (WIDTH,))
    assert matches("conv_gemm", lambda w, b, x: conv(x, w, b, **change), weights, randn(IMAGE)) == 0


def test_conv_gemm_takes_the_phases_of_an_upsampling():
    def function(w, b, x):
        return conv(F.interpolate(x, scale_factor=2.0), w, b)

    assert step_ops(function, randn(*CONV), randn((1, WIDTH, 15, 18))) == {"conv_gemm": 1}


def resnet(scale1, offset1, w1, b1, scale2, offset2, w2, b2, shortcut, shortcut_bias, x, skip, time):
    total = torch.cat([x.permute(0, 3, 1, 2), skip], dim=1)
    hidden = conv(F.silu(F.group_norm(total, 8, scale1, offset1)), w1, b1) + time[:, :, None, None]
    hidden = conv(F.silu(F.group_norm(hidden, 8, scale2, offset2)), w2, b2)
    return F.group_norm(F.conv2d(total, shortcut, shortcut_bias) + hidden, 8, scale2, offset2)


def resnet_operands():
    """A group of the first norm lies across the join."""
    both = WIDTH + 80
    weights = ((both,), (both,), (WIDTH, both, 3, 3), (WIDTH,), *NORM, *CONV, (WIDTH, both, 1, 1), (WIDTH,))
    return randn(*weights), randn((2, 5, 7, WIDTH), (2, 80, 5, 7), (2, WIDTH))


def test_a_resnet_writes_no_concatenation_and_measures_only_its_inputs():
    assert step_ops(resnet, *resnet_operands()) == {"measure": 2, "normalize": 3, "conv_gemm": 2}


def test_a_shortcut_left_to_cublas_reads_the_halves_too():
    ops = step_ops(resnet, *resnet_operands(), disable=["conv_gemm"])
    assert ops == {"measure": 4, "normalize": 3, "conv": 2, "linear": 1, "linear_into": 1}


def test_winograd_s_output_takes_the_adds_and_the_moments():
    with mock.patch.multiple("compilefast.passes.conv.winograd_conv", MIN_CHANNELS=WIDTH, MIN_TILES=1):
        ops = step_ops(resnet, *resnet_operands())
    assert (ops["measure"], ops["measured_winograd_output"], ops["normalize"]) == (2, 2, 3)


@pytest.mark.parametrize("least_tiles", [1, 10**6], ids=["Winograd", "direct"])
def test_a_convolutions_weight_is_derived_by_one_call(least_tiles):
    with mock.patch.multiple(
        "compilefast.passes.conv.winograd_conv", MIN_CHANNELS=WIDTH, MIN_TILES=least_tiles
    ):
        program = compiled(lambda w, x: F.conv2d(x, w, padding=1), randn((WIDTH, WIDTH, 3, 3)), randn(IMAGE))
    calls = [call.target for call in program.stages.segments[0].routine._calls]
    assert [each.__name__ for each in calls if each is not torch.ops.aten.permute.default] == [
        "winograd_weights" if least_tiles == 1 else "dense_taps"
    ]


def test_a_skip_connection_is_measured_once_by_its_add():
    def function(scale, offset, wide_scale, wide_offset, w, x):
        skip = F.conv2d(x, w) + x
        hidden = F.group_norm(skip, 8, scale, offset).tanh()
        return F.group_norm(torch.cat([hidden, skip], dim=1), 8, wide_scale, wide_offset)

    ops = step_ops(function, randn(*NORM, (2 * WIDTH,), (2 * WIDTH,), (WIDTH, WIDTH, 1, 1)), randn(IMAGE))
    assert ops == {"linear": 1, "measure": 2, "normalize": 2, "tanh": 1}


def test_a_map_joined_to_itself():
    def function(scale, offset, w, x):
        total = F.conv2d(x, w) + x
        return total, F.group_norm(torch.cat([total, total], dim=1), 8, scale, offset)

    weights = randn((2 * WIDTH,), (2 * WIDTH,), (WIDTH, WIDTH, 1, 1))
    assert step_ops(function, weights, randn(IMAGE)) == {"linear": 1, "measure": 1, "normalize": 1}


def test_moments_near_miss():
    def function(w, b, scale, offset, x, lasting):
        hidden = conv(x, w, b)
        kept = torch.cat([hidden, x], dim=1)
        across_stages = torch.cat([hidden, conv(lasting, w, b)], dim=1)
        return kept, *(F.group_norm(total, 8, scale, offset) for total in (kept, across_stages))

    weights = randn(*CONV, (2 * WIDTH,), (2 * WIDTH,))
    assert matches("group_norm_moments", function, weights, randn(IMAGE, IMAGE), conditioning=[1]) == 0


def fp8_error(function, weights, inputs):
    """The matches of `fp8_conv`, and the result's relative error."""
    recording = record(lambda *tensors: function(*weights, *tensors), weights, inputs)
    with torch.no_grad(), mock.patch("compilefast.ops.fp8.why_unfit", return_value=None):
        program = build_program(recording, weights, inputs, (), Options(precision="fp8"), in_loop=True)
    slots = [torch.empty(slot.shape, dtype=slot.dtype) for slot in program.stages.slots]
    (output,) = program.stages.run([*weights, *inputs, *program.constants, *slots], Stage.WEIGHTS)
    exact = function(*weights, *inputs)
    return program.rewrites.get("fp8_conv", 0), (output - exact).norm() / exact.norm()


def test_fp8_conv():
    count, error = fp8_error(resnet, *resnet_operands())
    assert count == 2 and 0.01 < error < 0.06


@pytest.mark.parametrize(
    ("card", "side", "expected"),
    [
        (Card((8, 9), 4), 16, 1),
        (Card((12, 0), 4), 16, 1),
        (Card((8, 9), 5), 16, 0),  # too few tiles
        (Card((8, 9), 2), 8, 0),  # half empty ones
        (Card((10, 0), 4), 16, 0),
        (Card((9, 0), 132), 8, 1),
    ],
)
def test_off_hopper_fp8_conv_takes_only_maps_that_suit_the_plain_kernel(card, side, expected):
    def function(w, b, scale, offset, x):
        return conv(F.group_norm(x, 8, scale, offset), w, b)

    weights = randn((WIDTH, 256, 3, 3), (WIDTH,), (256,), (256,))
    with mock.patch("compilefast.ops.dispatch.card", return_value=card):
        count, error = fp8_error(function, weights, randn((2, 256, side, side)))
    assert count == expected and error < (0.06 if expected else 1e-12)


def test_fp8_conv_holds_the_largest_value_that_a_norm_can_give():
    x = torch.zeros(IMAGE, dtype=torch.float64)
    x[:, :, 2, 3] = torch.eye(2, WIDTH) * 1e4
    weights = [*randn(*CONV), torch.full((WIDTH,), 30.0).double(), torch.full((WIDTH,), 100.0).double()]
    count, error = fp8_error(
        lambda w, b, *norm: conv(F.group_norm(norm[2], 1, *norm[:2]), w, b), weights, [x]
    )
    assert count == 1 and error < 0.06


def test_fp8_conv_leaves_other_inputs_and_a_shared_norm_alone():
    def function(w, b, scale, offset, x):
        normed = F.group_norm(conv(x, w, b), 8, scale, offset)
        return conv(normed, w, b) + normed

    count, error = fp8_error(function, randn(*CONV, *NORM), randn(IMAGE))
    assert count == 0 and error < 1e-12


@pytest.mark.parametrize(("side", "kept"), [(2, 0), (3, 1)])
def test_a_weight_that_dwarfs_its_map_is_not_copied(side, kept):
    program = compiled(lambda w, b, x: conv(x, w, b), randn(*CONV), randn((2, WIDTH, side, side)))
    assert program.stages.step_ops == {"conv_gemm": 1}
    assert len(program.stages.slots) == kept
    assert program.budget.spent == kept * WIDTH * WIDTH * 9 * 8
