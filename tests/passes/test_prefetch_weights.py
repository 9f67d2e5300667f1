from unittest import mock

import torch
import torch.nn.functional as F

from compilefast.ops.conv.winograd_conv import winograd_input
from compilefast.ops.norm.layer_norm import layer_norm
from compilefast.ops.norm.normalize import normalize
from compilefast.passes import prefetch_weights
from compilefast.passes.conv import winograd_conv
from tests.passes.helpers import matches, randn


def told(function, weights, inputs):
    """The matches, and for each kernel that asks: its op, the shape of the weight, its rows, the turn."""
    with mock.patch.object(prefetch_weights, "_tell", wraps=prefetch_weights._tell) as tell:
        count = matches("prefetch_weights", function, weights, inputs)
    askers = [asker for call in tell.call_args_list for asker in call.args[0]]
    wishes = [(asker.target, *asker.kwargs["upcoming"]) for asker in askers]
    return count, [(op, weight.meta["spec"].shape, rows, turn) for op, weight, rows, turn in wishes]


def test_a_norm_asks_for_the_next_weight_and_not_for_the_one_after():
    def block(gain, first, second, x):
        return F.linear(F.linear(F.layer_norm(x, (8,), gain), first).tanh(), second)

    assert told(block, randn(8, (24, 8), (8, 24)), randn((2, 5, 8))) == (1, [(layer_norm, (24, 8), 24, 0)])


def test_two_kernels_take_turns_at_a_derived_weight():
    def block(gain, bias, weight, x):
        return F.conv2d(F.silu(F.group_norm(x, 8, gain, bias)), weight, padding=1)

    with mock.patch.multiple(winograd_conv, MIN_CHANNELS=1, MIN_TILES=1):
        found = told(block, randn(64, 64, (72, 64, 3, 3)), randn((2, 64, 4, 6)))
    assert found == (1, [(normalize, (16, 64, 72), 16 * 72, 0), (winograd_input, (16, 64, 72), 16 * 72, 1)])


def test_an_operand_that_the_step_computes_is_not_asked_for():
    def block(gain, x, y):
        return F.linear(F.layer_norm(x, (8,), gain), torch.tanh(y))

    assert told(block, randn(8), randn((2, 5, 8), (24, 8))) == (0, [])
