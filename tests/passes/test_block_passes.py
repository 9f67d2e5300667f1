"""The passes over a transformer block: a LayerNorm folded away, two layers joined, and FP8."""

from unittest import mock

import pytest
import torch.nn.functional as F

from tests.passes.helpers import compiled, matches, randn, step_ops
from tests.passes.test_linear_passes import gated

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
    return result, {"hidden": hidden, "stream": stream}.get(change, x) * 2


def block(change=None, outputs=WIDTH, tokens=9):
    weights = randn(VECTOR, VECTOR, SQUARE, VECTOR, (288, WIDTH), (288,), (WIDTH, 144), (outputs, WIDTH))
    weights = [w / w.shape[1] ** 0.5 if w.ndim == 2 else w for w in weights]
    return lambda *args: transformer(*args, change), weights, randn((2, tokens, WIDTH), (2, 5, WIDTH))


@pytest.fixture
def fp8():
    """Options for `compiled`. A wrong scale or a lost bias would err by several times this."""
    with mock.patch("compilefast.ops.fp8.why_unfit", return_value=None):
        yield {"precision": "fp8", "conditioning": [1], "relative_error": 0.08}


def test_a_block_keeps_no_layer_norm():
    ops = step_ops(*block(), conditioning=[1])
    assert "layer_norm" not in ops
    assert (ops["normed_linear"], ops["normed_linear_geglu"]) == (2, 1)


def test_fold_layer_norm_needs_one_reader_and_weights_that_hold_still():
    def function(w, x, y, moving):
        shared = F.layer_norm(x, VECTOR)
        moving_gain, moving_bias = F.layer_norm(y, VECTOR, moving[0]), F.layer_norm(y + moving[1], VECTOR)
        moving_weight = F.linear(F.layer_norm(x * y, VECTOR), moving)
        return F.linear(shared, w), shared, F.linear(moving_gain, w), F.linear(moving_bias, w), moving_weight

    assert matches("fold_layer_norm", function, randn(SQUARE), randn((3, WIDTH), (3, WIDTH), SQUARE)) == 0


def test_a_folded_norm_reads_the_stream_before_it_is_overwritten():
    def function(w, b, x):
        stream = F.linear(x, w, b)
        normed = F.layer_norm(stream, VECTOR)
        stream = stream + F.linear(x.tanh(), w, b)
        return stream, F.linear(normed, w)

    rewrites = compiled(function, randn(SQUARE, VECTOR), randn((3, WIDTH))).rewrites
    assert (rewrites["gemm_residual"], rewrites["fold_layer_norm"]) == (1, 1)


@pytest.mark.parametrize(
    ("change", "outputs", "expected"),
    [(None, 16, 1), (None, 8, 1), (None, 24, 0), ("hidden", 16, 0), ("stream", 16, 0)],
)
def test_join_linears(change, outputs, expected):
    with mock.patch("compilefast.ops.normed_linear.MIN_GEGLU_WAVES", 1):
        assert matches("join_linears", *block(change, outputs, tokens=128)) == expected


def test_join_linears_leaves_a_small_map_alone():
    assert matches("join_linears", *block()) == 0


@pytest.mark.parametrize(("width", "expected"), [(640, 1), (1280, 0)])
def test_fold_layer_norm_by_width(width, expected):
    def function(w, x):
        return F.linear(F.layer_norm(x, (width,)), w)

    assert matches("fold_layer_norm", function, randn((8, width)), randn((3, width))) == expected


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
