"""The references, which run wherever a kernel cannot."""

import pytest
import torch
import torch.nn.functional as F

from compilefast.ops.conv.upsample_conv import interleave_phases, phase_weights
from compilefast.ops.linear.bias_residual import bias_residual
from tests.ops.cases import ODD_CASES, Draw, exact_outputs


@pytest.mark.parametrize("name", ODD_CASES)
def test_reference_follows_the_formula_and_returns_fresh_tensors(name):
    call = ODD_CASES[name](Draw("cpu", torch.float64, sliced=1))
    on_meta = ODD_CASES[name](Draw("meta", torch.float16))()
    inputs = {arg.untyped_storage().data_ptr() for arg in call.args if torch.is_tensor(arg)}
    for output, exact, meta in zip(call(), exact_outputs(call), on_meta, strict=True):
        torch.testing.assert_close(output, exact)
        assert output.is_contiguous() and output.untyped_storage().data_ptr() not in inputs
        assert meta.shape == output.shape and meta.is_contiguous()


def test_four_phases_are_upsampling_and_convolution():
    draw = Draw("cpu", torch.float64)
    x, weight, bias = draw(2, 6, 5, 3), draw(7, 6, 3, 3), draw(7)
    expected = F.conv2d(F.interpolate(x, scale_factor=2.0), weight, bias, padding=1)
    phases = F.conv2d(x, phase_weights(weight.movedim(1, -1)).movedim(-1, 1), padding=1)
    torch.testing.assert_close(interleave_phases(phases.movedim(1, -1), bias).movedim(-1, 1), expected)


def test_an_empty_tensor_passes_through():
    assert bias_residual(torch.empty(0, 8), torch.ones(8)).shape == (0, 8)
