"""LoRAs that are merged as far as the budget goes, and low-rank terms beyond that."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from compilefast.passes.linear.joined_linear import MIN_ROWS
from compilefast.runtime import program
from tests.passes.helpers import compiled, matches, randn, step_ops

UNMERGED = {"disable": ["merge_lora"]}


def adapted(w, b, down, up, x, scale=0.7):
    return F.linear(x, w, b) + F.linear(F.linear(x, down), up) * scale


def weights(inputs=6):
    return randn((8, inputs), (8,), (2, inputs), (8, 2))


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("rows", [(2, 5), ()])
def test_scale_bias_and_add_go_into_the_products(has_bias, rows):
    def function(w, b, down, up, x):
        return adapted(w, b if has_bias else None, down, up, x)

    ops = step_ops(function, weights(), randn((*rows, 6)), **UNMERGED)
    assert ops == {"linear": 1, "up_projection": 1, "linear_into": 1}


def test_several_adapters_share_one_term():
    def function(w, b, down, up, down2, up2, x):
        return adapted(w, b, down, up, x) + F.linear(F.linear(x, down2), up2) * -1.5

    ops = step_ops(function, weights() + randn((3, 6), (8, 3)), randn((2, 5, 6)), **UNMERGED)
    assert ops == {"linear": 2, "up_projection": 2, "linear_into": 1}


@pytest.mark.parametrize(
    ("approximate", "rest"), [("tanh", {"linear_gelu_into": 1}), ("none", {"linear_into": 1, "gelu": 1})]
)
def test_gelu_keeps_its_epilogue(approximate, rest):
    def function(*tensors):
        return F.gelu(adapted(*tensors), approximate=approximate)

    ops = step_ops(function, weights(), randn((2, 5, 6)), **UNMERGED)
    assert ops == {"linear": 1, "up_projection": 1, **rest}


def test_a_joined_input_is_still_not_written():
    def function(w, b, down, up, head, tail):
        return adapted(w, b, down, up, torch.cat([head, tail], -1))

    ops = step_ops(function, weights(24), randn((MIN_ROWS, 8), (MIN_ROWS, 16)), **UNMERGED)
    assert ops == {"linear": 1, "up_projection": 1, "linear_into": 3}


@pytest.mark.parametrize(
    "function",
    [
        lambda w, b, down, up, x: F.linear(x, w) + F.linear(F.linear(x * 2, down), up),
        lambda w, b, down, up, x: F.linear(x, w) + F.linear(F.linear(x, down), up, b),
        lambda w, b, down, up, x: F.linear(x, w) + F.linear(F.linear(x, down), up[:1]),
        lambda w, b, down, up, x: ((base := F.linear(x, w)) + F.linear(F.linear(x, down), up), base),
    ],
    ids=["another input", "a bias of its own", "broadcast", "read twice"],
)
def test_near_miss(function):
    assert matches("low_rank", function, weights(), randn((5, 6)), **UNMERGED) == 0


def test_a_term_of_an_earlier_stage_is_never_overwritten():
    def function(b, down, up, w, prompt):
        return adapted(w, b, down, up, prompt)

    assert matches("low_rank", function, weights()[1:], randn((8, 6), (5, 6)), conditioning=[1]) == 0


def test_a_small_budget_goes_to_the_layer_with_the_most_tokens():
    def function(*tensors):
        return adapted(*tensors[:4], tensors[-2]), adapted(*tensors[4:8], tensors[-1])

    with mock.patch.object(program, "budget_by_rule", return_value=8 * 16 * 8):
        built = compiled(function, weights(6) + weights(16), randn((1, 6), (50, 16)))
    assert built.rewrites == {"merge_lora": 1, "low_rank": 1}
    assert [slot.shape for slot in built.stages.slots] == [(8, 16)]
