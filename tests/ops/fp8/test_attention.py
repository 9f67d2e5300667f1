"""FP8 self-attention on inputs as trained models have them: outliers, sharp scores, and many keys."""

from unittest import mock

import pytest
import torch

from compilefast.ops import dispatch
from compilefast.ops.fp8 import E4M3, E4M3_MAX, attention
from compilefast.ops.fp8.attention import fp8_self_attention
from compilefast.ops.fp8.attention_units import attention_units
from compilefast.ops.fp8.fp8_linear import fp8_linear
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.norm.layer_norm import fp8_layer_norm, layer_norm_reference
from tests.ops.cases import Draw, _attention, exact_outputs, relative_error
from tests.ops.fp8.cases import EPS, fp8_self_attention_call

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_no_input_takes_a_channel_beyond_its_unit_and_the_worst_comes_near(device):
    draw = Draw(device, torch.float16)
    weight, gain, offset = draw(3 * 128, 336, std=0.05), draw(336), draw(336)
    weight[::7] *= 40
    weight[5] = 0
    ones = torch.ones(len(weight), device=device)
    inverse_units, scales, value_units = attention_units(weight, ones, gain, offset, 0.125)
    worst = weight.double() * gain
    normed = layer_norm_reference(torch.cat([worst, -worst]), gain.double(), offset.double(), 1e-12)
    peaks = (normed @ weight.double().T).abs().amax(0) * inverse_units
    assert peaks.max() <= E4M3_MAX * 1.001 and peaks[256:].min() > 0.95 * E4M3_MAX
    q, k, v = inverse_units.view(3, 2, 64)
    torch.testing.assert_close(q * k * scales[:, None], torch.full_like(q, 0.125))
    torch.testing.assert_close(v.flatten() * value_units, ones[:128])


def massive_channel(x, gain, offset, packed, last):
    """It takes nearly all of the norm's length, and the gains make up for that."""
    x[..., 7] += 300
    gain *= 15
    gain[7] = 0


def outliers_in_each_of_q_k_and_v(x, gain, offset, packed, last):
    packed[3] *= 100
    packed[320 + 3] /= 100
    packed[320 + 70] *= 8
    packed[640 + 9] *= 1000
    last[:, 9] /= 1000


def sharp(x, gain, offset, packed, last):
    packed[:640] *= 2.5


def each_token_finds_itself(x, gain, offset, packed, last):
    packed[320:640] = packed[:320]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "change", [massive_channel, outliers_in_each_of_q_k_and_v, sharp, each_token_finds_itself]
)
def test_it_errs_at_most_twice_as_much_as_16_bit_attention_after_an_fp8_projection(change, device):
    call = fp8_self_attention_call(Draw(device, torch.float16), (1, 300, 320))
    change(*call.args)
    x, gain, offset, packed, last = call.args
    qkv = fp8_linear(*fp8_layer_norm(x, gain, offset, EPS), *quantize_rows(packed), None, x.dtype)
    partly = _attention(*qkv.double().chunk(3, -1), 5, 0.125) @ last.double().T
    (output,), (exact,) = call(), exact_outputs(call)
    assert relative_error(output, exact) < 2 * relative_error(partly, exact)


def operands(images, tokens):
    """q and k are small whole numbers, so that the tensor cores' short sums leave the scores exact."""
    q, k, v = Draw("cuda", torch.float32)(3, images, tokens, 128, std=4)
    return [x.to(E4M3) for x in (q.round(), k.round(), v + 2)]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100, 129, 1024, 4500])
@pytest.mark.parametrize("spread", [0.01, 1, 4, 30, 1e4])
def test_any_sharpness_and_length(spread, tokens):
    """`spread` is the scores' deviation. Values with a mean would show sums that lose their small terms."""
    q, k, v = operands(2, tokens)
    scales = torch.tensor([1, 0.5], device="cuda") * spread / 128
    with dispatch.references_only():
        reference = fp8_self_attention(q, k, v, scales)
    wide = (q.double().unflatten(-1, (2, 64)) * scales[:, None]).flatten(-2)
    exact = _attention(wide, k.double(), v.double(), 2, 1.0)
    errors = [relative_error(y, exact) for y in (fp8_self_attention(q, k, v, scales), reference)]
    assert errors[0] <= max(1.5 * errors[1], 0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [0.0, 1e-38, 1e3, 1e20])
def test_no_scale_gives_nan(scale):
    y = fp8_self_attention(*operands(1, 200), torch.full((2,), scale, device="cuda"))
    assert y.float().isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("differ", [False, True])
def test_guidance_changes_no_bit(differ):
    q, k, v = (torch.cat([x.view(torch.uint8)] * 2) for x in operands(1, 700))
    v[1, 500, 77] ^= 8 * differ
    args = *(x.view(E4M3) for x in (q, k, v)), torch.full((2,), 0.02, device="cuda")
    with mock.patch.object(attention, "_launch", wraps=attention._launch) as launch:
        guided = fp8_self_attention(*args, is_guided=True)
    assert launch.call_args.args[4].any() == differ
    assert torch.equal(guided.float(), fp8_self_attention(*args).float())
