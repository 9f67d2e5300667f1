"""The gated kernel as compiled, and the library's products, whose route depends on the device."""

import re

import pytest
import torch
import torch.nn.functional as F

from compilefast.ops.library import linear_gelu, linear_gelu_into, linear_into, up_projection
from tests.ops.cases import Draw, exact_outputs, relative_error
from tests.ops.linear.cases import GATES, gated_call


@pytest.mark.parametrize("activation", GATES)
def test_gated_reference_follows_the_formula(activation):
    call = gated_call(Draw("cpu", torch.float64), (5, 12), activation, halves=True)
    torch.testing.assert_close(call(), exact_outputs(call))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_moves_16_bytes_at_a_time_and_compiles_once(activation):
    pytest.importorskip("triton")
    from tests.ops.offline import compiling_for, resources

    with compiling_for(90) as kernels:
        for tokens, halves in [(1, False), (77, True), (4128, False)]:
            gated_call(Draw("meta", torch.bfloat16), (1, tokens, 10240), activation, halves)()
    (kernel,) = set(kernels)
    assert resources(kernel)[1] == 0
    assert set(re.findall(r"(?:ld|st)\.global\S*", kernel.asm["ptx"])) == {
        "ld.global.v4.b32",
        "st.global.v4.b32",
    }


def tanh_gelu(x):
    return x * GATES["gelu_tanh"](x)


# cuBLASLt declines a single row, in some releases, and a bias with gaps.
@pytest.mark.parametrize(("rows", "sliced"), [((2, 50), 0), ((1,), 0), ((), 0), ((7,), 1)])
def test_the_epilogue_is_gelus_tanh_form_on_every_route(device, rows, sliced):
    """The exact form is up to 5e-4 away."""
    draw = Draw(device, torch.float32, sliced)
    x, weight, bias, residual = (
        draw(*rows, 64),
        draw(256, 64, std=0.2),
        draw(512)[:: 1 + sliced][:256],
        draw(*rows, 256),
    )
    product = F.linear(x.double(), weight.double())
    expected = tanh_gelu(product + bias), tanh_gelu(product + residual)
    found = linear_gelu(x, weight, bias), linear_gelu_into(x, weight, residual)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4, check_dtype=False)


def test_an_up_projection_ignores_what_its_new_buffer_held(device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, shape: self.new_full(shape, torch.nan))
    draw = Draw(device, torch.float32)
    reduced, up = draw(2, 5, 8), draw(16, 8)
    torch.testing.assert_close(up_projection(reduced, up, 0.5, None, None), reduced @ up.T / 2)


@pytest.mark.gpu
def test_fluxs_products_err_no_more_than_eagers_and_copy_no_weight():
    draw = Draw("cuda", torch.bfloat16)
    x, attended, reduced = draw(1, 512, 3072), draw(1, 512, 3072), draw(1, 512, 64)
    first, second = draw(12288, 3072, std=0.02), draw(3072, 15360, std=0.01)
    bias, up = draw(12288), draw(12288, 64, std=0.1)
    operands = x, attended, reduced, first, second, bias, up

    def eager(x, attended, reduced, first, second, bias, up):
        hidden = F.linear(x, first, bias)
        plain, adapted = (
            F.gelu(h, approximate="tanh") for h in (hidden, hidden + F.linear(reduced, up) * 0.7)
        )
        return plain, adapted, F.linear(torch.cat([attended, plain], -1), second)

    def ours():
        plain = linear_gelu(x, first, bias)
        adapted = linear_gelu_into(x, first, up_projection(reduced, up, 0.7, bias, None))
        return plain, adapted, linear_into(plain, second[:, 3072:], F.linear(attended, second[:, :3072]))

    exact = eager(*(tensor.double() for tensor in operands))
    for found, stock, expected in zip(ours(), eager(*operands), exact, strict=True):
        assert relative_error(found, expected) <= 2 * relative_error(stock, expected)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours()
    assert torch.cuda.max_memory_allocated() - before < first.nbytes
