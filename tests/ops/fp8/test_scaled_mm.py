"""PyTorch's FP8 product, and when it is taken."""

import pytest
import torch

from compilefast.ops import dispatch
from compilefast.ops.fp8 import scaled_mm
from compilefast.ops.fp8.fp8_linear import fp8_linear
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.fp8.scaled_mm import library_is_preferred, scaled_mm_linear
from tests.ops.cases import Draw, relative_error

# (images, tokens, inputs, outputs). On a GPU: FLUX's deepest and widest layers, and short prompts.
SIZES = [
    ("cpu", (2, 5, 48, 32)),
    *(
        pytest.param("cuda", sizes, marks=pytest.mark.gpu)
        for sizes in [(1, 4608, 15360, 3072), (1, 4608, 3072, 21504), (2, 7, 3072, 9216)]
    ),
    *(pytest.param("cuda", (1, tokens, 12288, 3072), marks=pytest.mark.gpu) for tokens in (8, 40, 256)),
]


@pytest.mark.parametrize(("device", "sizes"), SIZES)
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_multiplies_what_was_quantised(has_bias, device, sizes):
    *rows, depth, width = sizes
    if device == "cuda" and not library_is_preferred(depth, width, torch.bfloat16, torch.device(device)):
        pytest.skip("not used on this GPU")
    draw = Draw(device, torch.bfloat16)
    x, weight = draw(*rows, depth) * draw(*rows, 1), draw(width, depth, std=depth**-0.5) * draw(width, 1)
    x[:, 0, 3] = 3000
    operands, bias = (*quantize_rows(x), *quantize_rows(weight)), draw(width) if has_bias else None
    try:
        found = scaled_mm_linear(*operands, bias, x.dtype)
    except RuntimeError:
        if device == "cuda" or torch.__version__ >= "2.14":
            raise
        pytest.skip("this release has scales for rows only on a GPU")
    x, weight = (values.double() * scales[..., None] for values, scales in (operands[:2], operands[2:]))
    exact = x @ weight.T + (bias if has_bias else 0)
    # Half of what e4m3 itself costs a product. The tensor cores' sums keep fewer bits than fp32.
    assert all(relative_error(found[:, part], exact[:, part]) < 0.02 for part in (slice(1), slice(1, None)))


def test_a_shape_that_cublas_declines_goes_to_our_product_and_no_other_error_does(monkeypatch):
    draw, asked = Draw("cpu", torch.bfloat16), []
    operands = *quantize_rows(draw(1, 3, 64)), *quantize_rows(draw(32, 64)), draw(32), torch.bfloat16

    def failing(*args, **kwargs):
        asked.append(status)
        raise RuntimeError(f"CUDA error: {status} when calling `cublasLtMatmulAlgoGetHeuristic`")

    monkeypatch.setattr(torch, "_scaled_mm", failing)
    monkeypatch.setattr(scaled_mm, "_declined", set())
    with pytest.raises(RuntimeError, match=(status := "CUBLAS_STATUS_EXECUTION_FAILED")):
        scaled_mm_linear(*operands)
    status = "CUBLAS_STATUS_NOT_SUPPORTED"
    for _ in range(2):
        assert torch.equal(scaled_mm_linear(*operands), fp8_linear(*operands))
    assert asked.count(status) == 1


@pytest.mark.parametrize(
    ("capability", "platform", "dtype", "depth", "expected"),
    [
        ((9, 0), "linux", torch.bfloat16, 3072, True),
        ((9, 0), "linux", torch.bfloat16, 1152, False),
        ((9, 0), "linux", torch.float16, 3072, False),
        ((9, 0), "win32", torch.bfloat16, 3072, False),
        ((8, 9), "linux", torch.bfloat16, 3072, False),
    ],
)
def test_the_rule(capability, platform, dtype, depth, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "card", lambda _: dispatch.Card(capability, 132))
        patch.setattr(dispatch, "GLUON_FAILURE", None)
        patch.setattr("sys.platform", platform)
        assert library_is_preferred(depth, 4 * depth, dtype, torch.device("cpu")) == expected
