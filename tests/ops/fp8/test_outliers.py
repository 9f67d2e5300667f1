"""FP8 on inputs as trained models have them, with outlier channels and rows."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from compilefast.ops import dispatch
from compilefast.ops.fp8 import fp8_linear, quantize
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.fp8.quantize_activated import quantize_activated
from compilefast.ops.norm import layer_norm
from compilefast.ops.norm.modulated_norm import Norm, fp8_modulated_norm
from tests.ops.cases import Draw, exact_outputs, relative_error
from tests.ops.fp8 import cases as fp8_cases

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def row_errors(call):
    (output,), (exact,) = call(), exact_outputs(call)
    return (output.double() - exact).norm(dim=-1) / exact.norm(dim=-1)


def without_range_limits(x):
    """As `quantize_rows`, in a format with e4m3's four significant bits and any exponent."""
    mantissa, exponent = torch.frexp(x.float())
    return torch.ldexp((mantissa * 16).round() / 16, exponent), torch.ones(x.shape[:-1], device=x.device)


@pytest.mark.parametrize("device", DEVICES)
def test_rows_of_any_magnitude_keep_their_precision(device):
    x = (
        Draw(device, torch.bfloat16)(33, 4112)
        * torch.logspace(-15, 30, 33, device=device)[:, None].bfloat16()
    )
    x[:, -3] *= 300
    x[5] = 0
    values, scales = quantize_rows(x)
    smallest_step = scales[:, None].double() * 2**-9
    error = (values.double() * scales[:, None] - x.double()).abs()
    assert (error <= torch.maximum(x.double().abs() / 16, smallest_step / 2) * 1.001).all()
    assert values.float().abs().amax(1).tolist() == [448] * 5 + [0] + [448] * 27


@pytest.mark.parametrize("device", DEVICES)
def test_outliers_cost_the_feed_forward_no_precision(device):
    call = fp8_cases.fp8_feed_forward_call(Draw(device, torch.bfloat16), (200, 320))
    x, gain, offset, pre_bias, first, bias, _ = call.args
    for vector in (gain, offset, pre_bias):
        vector[7] = 0
    gain[7] = 30
    x[::9, 7] = 3000  # The norm makes this 500 times a usual value, and GEGLU squares that.
    first[1280 + 5] *= 50
    bias[1280:] -= 2  # Most gates are shut.
    errors = row_errors(call)
    with (
        dispatch.references_only(),
        mock.patch.object(quantize, "quantize_rows_reference", without_range_limits),
        mock.patch.object(fp8_linear, "quantize_rows_reference", without_range_limits),
        mock.patch.object(layer_norm, "quantize_rows_reference", without_range_limits),
    ):
        ideal = row_errors(call)
    for rows in (slice(None), slice(None, None, 9)):
        assert errors[rows].mean() < 1.25 * ideal[rows].mean()


@pytest.mark.parametrize("device", DEVICES)
def test_attention_with_an_outlier_among_its_values(device):
    call = fp8_cases.fp8_attention_call(Draw(device, torch.float16), 100, heads=5, head_size=64)
    v = call.args[2]
    v[0, 0, 3] = 2000
    v[1] /= 1000
    assert row_errors(call).max() < 0.1


PRODUCERS = {
    "norm": (
        lambda x: fp8_modulated_norm(x, x.dtype, *Norm(eps=1e-6)),
        lambda x: F.rms_norm(x, x.shape[-1:]),
    ),
    "gelu": (lambda x: quantize_activated(x, "gelu_tanh"), lambda x: F.gelu(x, approximate="tanh")),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize(("outlier", "limit"), [(1, 0.045), (3000, 0.045), (10_000, 0.045), (100_000, 0.25)])
def test_outlier_channels_leave_the_others_their_precision(outlier, limit, producer, device):
    """The layer ignores those channels, so their size cannot hide what the others have lost.

    Rounding both operands to e4m3 costs 3.8% by itself. Beyond 28,672 to one, values are subnormal.
    """
    draw, (quantized, formula) = Draw(device, torch.bfloat16), PRODUCERS[producer]
    x, weight = draw(1, 24, 3072), draw(64, 3072)
    x[..., ::1000], weight[:, ::1000] = outlier, 0
    found = fp8_linear.fp8_linear(*quantized(x), *quantize_rows(weight), None, x.dtype)
    assert relative_error(found, formula(x.double()) @ weight.double().T) < limit
