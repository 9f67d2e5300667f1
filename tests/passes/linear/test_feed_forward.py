"""The passes on feed-forward layers: each fires, keeps the numbers, and leaves a near miss alone."""

import math

import pytest
import torch
import torch.nn.functional as F

from compilefast.passes.linear.joined_linear import MIN_ROWS
from compilefast.passes.linear.pack_projections import is_worth_packing
from tests.passes.helpers import compiled, matches, randn, step_ops


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def spelt_out_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


@pytest.mark.parametrize("gelu", [tanh_gelu, spelt_out_gelu])
@pytest.mark.parametrize("rows", [(2, 5), ()])
def test_gelu_gemm(gelu, rows):
    ops = step_ops(lambda w, b, x: gelu(F.linear(x, w, b)), randn((8, 6), (8,)), randn((*rows, 6)))
    assert ops == {"linear_gelu": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda w, b, x: F.gelu(F.linear(x, w, b)),
        lambda w, b, x: tanh_gelu(F.linear(x, w)),
        lambda w, b, x: (tanh_gelu(hidden := F.linear(x, w, b)), hidden),
        lambda w, b, x: spelt_out_gelu(F.linear(x, w, b), cubic=0.05),
    ],
    ids=["exact", "no bias", "read twice", "another constant"],
)
def test_gelu_gemm_near_miss(function):
    assert matches("gelu_gemm", function, randn((8, 6), (8,)), randn((5, 6))) == 0


def test_packing_leaves_gelu_its_epilogue():
    def function(q, k, w, b, x):
        return F.linear(x, q, b), F.linear(x, k, b), tanh_gelu(F.linear(x, w, b))

    ops = step_ops(function, randn((8, 6), (8, 6), (8, 6), (8,)), randn((5, 6)))
    assert ops == {"linear": 1, "linear_gelu": 1}


@pytest.mark.parametrize(
    ("product", "expected"),
    [
        pytest.param((8, 4096, 1280), True, id="SDXL at 2048 px"),
        pytest.param((8, 1024, 1536), True, id="SDXL's refiner"),
        pytest.param((2, 1536), True, id="its time projections"),
        pytest.param((1, 4608, 64), True, id="a LoRA's down-projection"),
        pytest.param((2, 4096, 1536), False, id="SD3.5's image stream"),
        pytest.param((2, 9216), False, id="its modulation"),
        pytest.param((1, 7800, 1536), False, id="Wan"),
        pytest.param((1, 512, 3072), False, id="FLUX's text stream"),
        pytest.param((1, 18432), False, id="its modulation too"),
    ],
)
def test_only_small_products_are_worth_packing(product, expected):
    assert is_worth_packing(product) is expected


def test_wide_projections_are_not_packed():
    def function(q, k, x):
        return F.linear(x, q), F.linear(x, k)

    assert matches("pack_projections", function, randn((3072, 2), (3072, 2)), randn((5, 2))) == 0


@pytest.mark.parametrize("activation", [F.silu, tanh_gelu, spelt_out_gelu, F.gelu])
@pytest.mark.parametrize(
    ("disable", "expected"), [((), {"linear": 1, "gated": 1}), (["pack_projections"], {"linear_gated": 1})]
)
def test_swiglu_of_two_projections(activation, disable, expected):
    def function(a, b, x):
        return activation(F.linear(x, a)) * F.linear(x, b)

    ops = step_ops(function, randn((8, 6), (8, 6)), randn((2, 5, 6)), disable=disable)
    assert ops == expected


@pytest.mark.parametrize("change", [None, "one bias", "two inputs", "value read twice"])
def test_swiglu_takes_in_both_layers_if_they_are_alike(change):
    def function(a, b, a_bias, b_bias, x):
        value = F.linear(
            x.sin() if change == "two inputs" else x, b, None if change == "one bias" else b_bias
        )
        product = F.silu(F.linear(x, a, a_bias)) * value
        return (product, value) if change == "value read twice" else product

    weights = randn((8, 6), (8, 6), (8,), (8,))
    ops = step_ops(function, weights, randn((2, 5, 6)), disable=["pack_projections"])
    assert (ops["linear"], ops["gated"]) == (2, 1) if change else ops == {"linear_gated": 1}


def test_swiglu_of_one_projections_halves():
    def function(w, x):
        value, gate = F.linear(x, w).chunk(2, -1)
        return value * F.silu(gate)

    assert step_ops(function, randn((16, 6)), randn((2, 5, 6))) == {"linear": 1, "gated": 1}


@pytest.mark.parametrize(("dtype", "expected"), [(torch.bfloat16, 1), (torch.float64, 0)])
def test_swiglu_takes_casts_to_fp32_only_if_they_widen(dtype, expected):
    def function(a, b, x):
        return F.silu(F.linear(x, a).float()).to(dtype) * F.linear(x, b)

    *weights, x = (tensor.to(dtype) for tensor in randn((8, 6), (8, 6), (5, 6)))
    assert matches("swiglu", function, weights, [x], disable=["pack_projections"]) == expected


@pytest.mark.parametrize(
    "product",
    [
        lambda value, gate: value * F.relu(gate),
        lambda value, gate: value[:, :1] * F.silu(gate),
        lambda value, gate: value.t() * F.silu(gate),
        lambda value, gate: (value * (activated := F.silu(gate)), activated),
    ],
    ids=["another activation", "broadcast", "no dense rows", "read twice"],
)
def test_swiglu_near_miss(product):
    def function(a, b, x):
        return product(F.linear(x, a), F.linear(x, b))

    assert matches("swiglu", function, randn((8, 6), (8, 6)), randn((8, 6))) == 0


def joined(w, b, head, tail):
    return F.linear(torch.cat([head, tail], 2), w, b)


def joined_operands(outputs=8, head=8, rows=MIN_ROWS):
    return randn((outputs, 24), (outputs,)), randn((2, rows // 2, head), (2, rows // 2, 24 - head))


def test_joined_linear_copies_neither_input_nor_weight():
    program = compiled(joined, *joined_operands())
    assert program.stages.step_ops == {"linear": 1, "linear_into": 1}
    assert not program.stages.slots


@pytest.mark.parametrize("change", [{"outputs": 16}, {"head": 4}, {"rows": MIN_ROWS - 2}])
def test_joined_linear_only_where_it_pays(change):
    assert matches("joined_linear", joined, *joined_operands(**change)) == 0


def test_joined_linear_leaves_a_concatenation_that_is_needed_anyway():
    def function(w, b, head, tail):
        both = torch.cat([head, tail], 2)
        return F.linear(both, w, b), both.sum()

    assert matches("joined_linear", function, *joined_operands()) == 0


@pytest.mark.parametrize(("kept", "expected"), [(0, 0), (1, 1)])
def test_joined_linear_never_overwrites_an_earlier_stage(kept, expected):
    assert matches("joined_linear", joined, *joined_operands(), conditioning=[kept]) == expected
