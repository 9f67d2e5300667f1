"""Self-attention in FP8, with the layers on both sides of it."""

from unittest import mock

import pytest
import torch.nn.functional as F

from compilefast.ops.dispatch import Card
from tests.passes.helpers import randn, step_ops

WIDTH = 128


def ops_of(change=None, disable=()):
    def function(gain, offset, to_q, to_k, to_v, out, bias, x):
        stream = F.linear(x, out, bias)
        normed = F.layer_norm(stream, (WIDTH,), None if change == "no gain" else gain / 2, offset / 4)
        q, k, v = (F.linear(normed, w, bias / 4 if change == "biases" else None) for w in (to_q, to_k, to_v))
        parts = {"keys as values": (q, k, k), "other order": (k, q, v)}.get(change, (q, k, v))
        heads = 1 if change == "wide heads" else 2
        split = (part.view(2, -1, heads, WIDTH // heads).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(*split, scale=0.2).transpose(1, 2).reshape(x.shape)
        result = F.layer_norm(stream + F.linear(mixed, 8 * out, bias), (WIDTH,))
        return result, {"shared keys": k, "shared result": mixed}.get(change, x) * 2

    vectors, matrices = randn(*[(WIDTH,)] * 3), [w / WIDTH**0.5 for w in randn(*[(WIDTH, WIDTH)] * 4)]
    with mock.patch("compilefast.ops.fp8.why_unfit", return_value=None):
        weights = [*vectors[:2], *matrices, vectors[2]]
        inputs = randn((2, 9, WIDTH))
        return step_ops(function, weights, inputs, precision="fp8", disable=disable, relative_error=0.1)


def test_all_between_the_norm_and_the_stream_is_in_e4m3():
    fp8_ops = {name for name in ops_of() if "fp8" in name or "attention" in name or "quantize" in name}
    assert fp8_ops == {"fp8_layer_norm", "fp8_linear_to_e4m3", "fp8_self_attention", "fp8_linear_into"}


@pytest.mark.parametrize(
    "change",
    ["no gain", "biases", "keys as values", "other order", "wide heads", "shared keys", "shared result"],
)
def test_near_miss(change):
    ops = ops_of(change)
    assert "fp8_linear" in ops and "fp8_self_attention" not in ops


def test_it_can_be_switched_off_alone():
    ops = ops_of(disable=["self_attention"])
    assert "fp8_linear" in ops and "fp8_self_attention" not in ops


def test_other_cards_keep_attention_in_16_bits():
    with mock.patch("compilefast.ops.dispatch.card", return_value=Card((8, 9), 128)):
        assert "fp8_self_attention" not in ops_of()
