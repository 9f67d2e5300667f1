"""ControlNet's scale in its weights, and the part of a UNet's step that does without its residuals."""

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
