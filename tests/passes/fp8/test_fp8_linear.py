"""The FP8 pass over a transformer block."""

from unittest import mock

import pytest
import torch.nn.functional as F

from tests.passes.helpers import compiled, matches, randn
from tests.passes.linear.test_linear_passes import gated

WIDTH = 16
SQUARE, VECTOR = (WIDTH, WIDTH), (WIDTH,)


def transformer(gain, offset, w, b, up, up_bias, down, out, x, prompt, change=None):
    def norm(stream):
        return F.layer_norm(stream, VECTOR, gain, offset, 1e-2)

    def heads(tokens):
        return tokens.view(2, -1, 2, WIDTH // 2).transpose(1, 2)

    stream = F.linear(x, w, b)
    stream = stream + F.linear(F.linear(norm(stream), w).tanh(), w, b)
    q, k, v = F.linear(norm(stream), w), F.linear(prompt, w), F.linear(prompt, w, b)
    mixed = F.scaled_dot_product_attention(heads(q), heads(k), heads(v))
    mixed = mixed.permute(0, 2, 3, 1) if change == "shuffled heads" else mixed.transpose(1, 2)
    stream = stream + F.linear(mixed.reshape(x.shape), w, b)
    hidden = gated(F.linear(norm(stream), up, up_bias))
    stream = stream + F.linear(hidden, down, b)
    result = F.linear(stream.view(-1, WIDTH), out, out[:, 0])
    return result, (hidden if change == "hidden" else x) * 2


def block(change=None):
    weights = randn(VECTOR, VECTOR, SQUARE, VECTOR, (288, WIDTH), (288,), (WIDTH, 144), SQUARE)
    weights = [w / w.shape[1] ** 0.5 if w.ndim == 2 else w for w in weights]
    return lambda *args: transformer(*args, change), weights, randn((2, 9, WIDTH), (2, 5, WIDTH))


@pytest.fixture
def fp8():
    """Options for `compiled`. A wrong scale or a lost bias would err by several times this."""
    with mock.patch("compilefast.ops.fp8.why_unfit", return_value=None):
        yield {"precision": "fp8", "conditioning": [1], "relative_error": 0.08}


def test_fp8_takes_the_layers_whose_input_a_kernel_can_quantise(fp8):
    program = compiled(*block(), **fp8)
    ops = program.stages.step_ops
    assert program.rewrites["fp8_linear"] == 5
    assert {name: count for name, count in ops.items() if "fp8" in name} == {
        "fp8_layer_norm": 3,
        "fp8_linear": 2,
        "fp8_cross_attention": 1,
        "fp8_linear_geglu": 1,
        "fp8_linear_into": 2,
    }
    assert "quantize_rows" not in ops and "in_e4m3_range" not in ops


@pytest.mark.parametrize(("change", "expected"), [("hidden", 3), ("shuffled heads", 4)])
def test_fp8_near_miss(change, expected, fp8):
    assert matches("fp8_linear", *block(change), **fp8) == expected


def test_fp8_leaves_attention_whole_while_its_values_are_made_in_the_step(fp8):
    assert matches("fp8_linear", *block(), **fp8 | {"conditioning": []}) == 4


def test_fp8_ends_in_a_layer_with_no_residual(fp8):
    def function(up, down, b, x, _):
        return F.linear(gated(F.linear(F.layer_norm(x, VECTOR), up)).view(-1, 144), down, b)

    weights, inputs = randn((288, WIDTH), (WIDTH, 144), VECTOR), randn((2, 9, WIDTH), (1,))
    assert matches("fp8_linear", function, weights, inputs, **fp8) == 2


def test_fp8_needs_one_reader_and_a_weight_that_holds_still(fp8):
    def function(w, x, moving):
        shared = F.layer_norm(x, VECTOR)
        return F.linear(shared, w), shared, F.linear(F.layer_norm(x * x, VECTOR), moving)

    assert matches("fp8_linear", function, randn(SQUARE), randn((3, WIDTH), SQUARE), **fp8) == 0
