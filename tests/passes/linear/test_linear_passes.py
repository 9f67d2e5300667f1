"""Each pass fires, keeps the numbers (`compiled` checks them), and leaves a near miss alone."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.helpers import compiled, matches, randn, step_ops


def test_simplify_drops_no_ops_and_repeats():
    def function(x):
        return F.silu(x.clone() / 1.0) + F.silu(x * 1)

    assert step_ops(function, [], randn((3, 4))) == {"silu": 1, "add": 1}


def test_simplify_keeps_what_changes_value_or_dtype():
    def function(x, n):
        return x / 1.5 + x.float(), n * 1.0, n + 2, n + 2.0

    assert matches("simplify", function, [], [*randn((3, 4)), torch.arange(4)]) == 0


def test_merge_lora_takes_several_adapters():
    def function(w, b, down, up, down2, up2, x):
        return F.linear(x, w, b) + F.linear(F.linear(x, down), up) * 0.7 + F.linear(F.linear(x, down2), up2)

    weights = randn((8, 6), (8,), (2, 6), (8, 2), (3, 6), (8, 3))
    assert step_ops(function, weights, randn((2, 5, 6))) == {"linear": 1}


@pytest.mark.parametrize(("spacing", "expected"), [(1, 1), (2, 0)])
def test_merge_lora_on_a_convolution_of_the_same_geometry(spacing, expected):
    def function(w, down, up, x):
        return (
            F.conv2d(x, w, padding=1) + F.conv2d(F.conv2d(x, down, padding=spacing, dilation=spacing), up) * 2
        )

    weights = randn((8, 6, 3, 3), (2, 6, 3, 3), (8, 2, 1, 1))
    assert matches("merge_lora", function, weights, randn((2, 6, 5, 7))) == expected


def test_merge_lora_needs_the_same_input():
    def function(w, down, up, x, y):
        return F.linear(x, w) + F.linear(F.linear(y, down), up)

    assert matches("merge_lora", function, randn((8, 6), (2, 6), (8, 2)), randn((5, 6), (5, 6))) == 0


def test_hoist_conditioning_moves_only_what_the_latent_does_not_reach():
    def function(w, v, x, prompt):
        return F.linear(x * F.linear(prompt, w), v)

    arguments = function, randn((8, 8), (8, 8)), randn((3, 8), (3, 8))
    assert matches("hoist_conditioning", *arguments, conditioning=[1]) == 1
    assert step_ops(*arguments, conditioning=[1]) == {"mul": 1, "linear": 1}
    assert matches("hoist_conditioning", *arguments) == 0


def test_pack_projections_makes_one_gemm_for_each_input():
    def function(a, b, c, bias_a, bias_b, bias_c, x):
        return F.linear(x, a, bias_a), F.linear(x, b, bias_b), F.linear(x, c, bias_c)

    weights = randn((8, 6), (16, 6), (8, 6), (8,), (16,), (8,))
    assert step_ops(function, weights, randn((2, 5, 6))) == {"linear": 1}


def test_pack_projections_needs_weights_that_hold_still():
    def function(a, x, b):
        return F.linear(x, a), F.linear(x, b)

    assert matches("pack_projections", function, randn((8, 6)), randn((5, 6), (8, 6))) == 0


def gated(hidden, gate_first=False, approximate="none"):
    value, gate = hidden.chunk(2, dim=-1)[:: -1 if gate_first else 1]
    return value * F.gelu(gate, approximate=approximate)


def test_geglu():
    assert step_ops(gated, [], randn((2, 5, 12))) == {"geglu": 1}


@pytest.mark.parametrize("change", [{"gate_first": True}, {"approximate": "tanh"}])
def test_geglu_near_miss(change):
    assert matches("geglu", lambda x: gated(x, **change), [], randn((2, 5, 12))) == 0


def test_geglu_gemm_unless_the_product_is_needed_too():
    def both(w, b, x):
        hidden = F.linear(x, w, b)
        return gated(hidden), hidden

    weights, inputs = randn((12, 6), (12,)), randn((2, 5, 6))
    assert step_ops(lambda *args: both(*args)[0], weights, inputs) == {"linear_geglu": 1}
    assert matches("geglu_gemm", both, weights, inputs) == 0


def attention(w, x, k, v, **options):
    q, k, v = (t.view(2, -1, 3, 4).transpose(1, 2) for t in (F.linear(x, w), k, v))
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).reshape(2, -1, 12)


@pytest.mark.parametrize("options", [{}, {"scale": 0.3}])
def test_cross_attention(options):
    inputs = randn((2, 20, 6), (2, 77, 12), (2, 77, 12))
    ops = step_ops(lambda *args: attention(*args, **options), randn((12, 6)), inputs)
    assert ops == {"projected_cross_attention": 1}


@pytest.mark.parametrize(
    ("keys", "causal", "masked"), [(154, False, False), (77, True, False), (77, False, True)]
)
def test_cross_attention_near_miss(keys, causal, masked):
    def function(w, x, k, v, mask):
        return attention(w, x, k, v, is_causal=causal, attn_mask=mask if masked else None)

    inputs = randn((2, 20, 6), (2, keys, 12), (2, keys, 12), (20, keys))
    assert matches("cross_attention", function, randn((12, 6)), inputs) == 0


def blocks(w, b, w2, b2, x, peek=False):
    first = stream = F.linear(x, w, b)
    for _ in range(3):
        stream = stream + F.linear(F.layer_norm(stream, (8,)), w2, b2)
    return F.linear(stream, w, b) * (first if peek else 2)


def test_gemm_residual_leaves_no_add():
    ops = step_ops(blocks, randn((8, 8), (8,), (8, 8), (8,)), randn((2, 5, 8)))
    assert ops == {"linear": 2, "layer_norm": 3, "linear_into": 3, "mul": 1}


def test_gemm_residual_sums_a_deep_streams_biases_in_one_op():
    def function(w, b, *biases_and_x):
        *biases, x = biases_and_x
        stream = F.linear(x, w, b)
        for bias in biases:
            stream = stream + F.linear(F.layer_norm(stream, (8,)), w, bias)
        return F.linear(stream, w, b)

    program = compiled(function, randn((8, 8), *[(8,)] * 7), randn((2, 5, 8)))
    assert program.rewrites["gemm_residual"] == 6
    assert sorted(slot.shape for slot in program.stages.slots) == [(6, 8), (8,)]


def test_gemm_residual_never_overwrites_what_is_read_later():
    weights = randn((8, 8), (8,), (8, 8), (8,))
    assert matches("gemm_residual", lambda *args: blocks(*args, peek=True), weights, randn((2, 5, 8))) == 0


def test_gemm_residual_never_overwrites_an_input_or_an_earlier_stage():
    def function(w, b, x, prompt):
        kept = F.linear(prompt, w, b)
        return x + F.linear(F.layer_norm(x, (8,)), w, b), kept + F.linear(F.layer_norm(kept, (8,)) * x, w, b)

    assert (
        matches("gemm_residual", function, randn((8, 8), (8,)), randn((5, 8), (5, 8)), conditioning=[1]) == 0
    )


def test_layer_norm_takes_the_add_before_it():
    def function(w, b, x, residual):
        total = x + residual
        return F.layer_norm(total, (8,), w, b, 1e-3), total

    assert step_ops(function, randn((8,), (8,)), randn((2, 5, 8), (2, 5, 8))) == {"skip_layer_norm": 1}


def test_layer_norm_leaves_a_scaled_add_and_two_dimensions_alone():
    def function(x, y):
        return F.layer_norm(torch.add(x, y, alpha=2), (8,)), F.layer_norm(x, (5, 8))

    program_matches = matches("layer_norm", function, [], randn((2, 5, 8), (2, 5, 8)))
    assert program_matches == 1
    assert step_ops(function, [], randn((2, 5, 8), (2, 5, 8)))["add"] == 1


def test_bias_residual():
    assert step_ops(lambda b, x, y: y + (x + b), randn((8,)), randn((5, 8), (5, 8))) == {"bias_residual": 1}


def test_bias_residual_leaves_other_broadcasts_alone():
    assert matches("bias_residual", lambda b, x: x + b, randn((5, 1)), randn((5, 8))) == 0
