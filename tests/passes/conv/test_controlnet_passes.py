"""ControlNet's and IP-Adapter's scales, and the part of a UNet's step that does without its residuals."""

import functools

import pytest
import torch
import torch.nn.functional as F

from compilefast.graph.nodes import Stage
from compilefast.graph.record import record
from compilefast.options import Options
from compilefast.runtime.program import build_program
from tests.passes.helpers import matches, randn, step_ops


def scaled(weight, bias, x, scale):
    return F.conv2d(x, weight, bias) * scale


def test_a_lasting_scale_moves_into_the_weights():
    weight, bias, x, scale = randn((6, 4, 1, 1), (6,), (2, 4, 3, 3), ())
    assert matches("fold_scale", scaled, [weight, bias], [x, scale], conditioning=[1]) == 1
    assert step_ops(scaled, [weight, bias], [x, scale], conditioning=[1]) == {"linear": 1}


@pytest.mark.parametrize(("scale", "conditioning"), [((), []), ((3,), [1])], ids=["changing", "no number"])
def test_other_scales_are_left_alone(scale, conditioning):
    weight, bias, x, scale = randn((6, 4, 1, 1), (6,), (2, 4, 3, 3), scale)
    assert matches("fold_scale", scaled, [weight, bias], [x, scale], conditioning=conditioning) == 0


def test_the_opening_does_without_the_late_inputs():
    def model(weight, x, residual):
        first, second = F.linear(x, weight).chunk(2, -1)
        return (first + residual).sin() * second.cos(), x.exp()

    weight, x, residual = randn((8, 4), (3, 4), (3, 4))
    recording = record(lambda *inputs: model(weight, *inputs), [weight], [x, residual])
    stages = build_program(recording, [weight], [x, residual], (), Options(), in_loop=True, late=[1]).stages
    assert stages.has_opening
    assert len(stages.segments[0](stages.with_room([weight, x, None]))) == 3  # product, cos and exp
    outputs = stages.run([weight, x, residual], Stage.WEIGHTS)
    torch.testing.assert_close(outputs, list(model(weight, x, residual)))


def attended(weight, scale, q, image, same=False):
    k = F.linear(image, weight).view(2, 3, 2, 4).transpose(1, 2)
    v = k if same else F.linear(image, weight.T).view(2, 3, 2, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(2, 5, 8) * scale


@pytest.mark.parametrize(
    ("conditioning", "same", "count"),
    [([1], False, 1), ([], False, 0), ([1], True, 0)],
    ids=["lasting values", "changing values", "values that are the keys"],
)
def test_an_attentions_scale_moves_into_lasting_values(conditioning, same, count):
    weight, scale, q, image = randn((8, 8), (), (2, 2, 5, 4), (2, 3, 8))
    function = functools.partial(attended, same=same)
    assert matches("fold_scale", function, [weight, scale], [q, image], conditioning=conditioning) == count
