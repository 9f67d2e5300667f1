"""Norms, their modulation and the gated residuals before them, as the transformers spell them."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.helpers import compiled, matches, randn, step_ops

C = 16
TOKENS, IMAGES, VECTOR = (2, 5, C), (2, 1, C), (C,)


def launches(function, weights, inputs, **options):
    """The step's ops, but for the views that it lists."""
    ops = step_ops(function, weights, inputs, **options)
    return {name: count for name, count in ops.items() if name not in ("unbind", "squeeze")}


def layer_norm(x):
    return F.layer_norm(x, VECTOR, eps=1e-3)


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def written_rms_norm(x, weight):
    return (x * torch.rsqrt(mean_square(x.float()) + 1e-3)).to(weight.dtype) * weight


RMS_NORMS = {
    "library": lambda w, x: F.rms_norm(x, VECTOR, w, 1e-3),
    "library, weight after": lambda w, x: w * F.rms_norm(x, VECTOR, eps=1e-3),
    "rsqrt": lambda w, x: w * (x * torch.rsqrt(mean_square(x) + 1e-3)),
    "power": lambda w, x: (x.square().mean(2, keepdim=True) + 1e-3).pow(-0.5) * x * w + w,
    "division": lambda w, x: x / ((x * x).mean(-1, keepdim=True) + 1e-3).sqrt(),
    "one plus weight": lambda w, x: x * torch.rsqrt(mean_square(x) + 1e-3) * (1 + w),
}
NOT_RMS_NORMS = {
    "over tokens": lambda x, y: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-3),
    "over two dimensions": lambda x, y: F.rms_norm(x, TOKENS[1:], eps=1e-3),
    "default eps": lambda x, y: F.rms_norm(x, VECTOR),
    "another tensor": lambda x, y: y * torch.rsqrt(mean_square(x) + 1e-3),
    "fourth power": lambda x, y: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-3),
    "inverted": lambda x, y: (mean_square(x) + 1e-3).sqrt() / x,
    "doubled eps": lambda x, y: x * torch.rsqrt(torch.add(mean_square(x), 1e-3, alpha=2)),
    "mean is read": lambda x, y: (x * torch.rsqrt((square := mean_square(x)) + 1e-3), square),
}


@pytest.mark.parametrize("name", RMS_NORMS)
def test_rms_norm_in_any_spelling(name):
    assert launches(RMS_NORMS[name], randn(VECTOR), randn(TOKENS)) == {"modulated_norm": 1}


@pytest.mark.parametrize("name", NOT_RMS_NORMS)
def test_what_is_no_rms_norm_stays(name):
    assert matches("modulated_norm", NOT_RMS_NORMS[name], [], randn(TOKENS, TOKENS)) == 0


def chunks(table, time):
    return (part[:, None] for part in time.flatten(1).chunk(3, 1))


MODULATIONS = {
    "chunks": ((2, 3, C), chunks),
    "table": ((2, 3, C), lambda table, time: (table[None] + time).chunk(3, 1)),
    "table and one embedding": ((2, 1, C), lambda table, time: (time + table).split(1, 1)),
    "table for each token": ((2, 5, 3, C), lambda table, time: (table + time).unbind(2)),
    "squeezed": ((2, 5, 3, C), lambda table, time: (x.squeeze(2) for x in (table + time).chunk(3, 2))),
    "indexed": ((2, 3, C), lambda table, time: ((table + time)[:, None, i] for i in (-1, 0, 1))),
}


@pytest.mark.parametrize("name", MODULATIONS)
def test_residual_norm_and_modulation_are_one_launch(name):
    time_shape, modulation = MODULATIONS[name]

    def function(table, x, branch, time):
        gate, scale, shift = modulation(table, time)
        x = gate * branch.sin() + x
        return layer_norm(x) * (1 + scale) + shift, x

    found = launches(function, randn((3, C)), randn(TOKENS, TOKENS, time_shape))
    assert found == {"sin": 1, "residual_norm": 1}


def test_one_is_added_before_the_scale_is_made_to_broadcast():
    def function(x, scale):
        return layer_norm(x) * (1 + scale)[:, None]

    assert launches(function, [], randn(TOKENS, (2, C))) == {"modulated_norm": 1}


def test_a_table_that_differs_by_token_is_added_first():
    def function(table, x, time):
        return layer_norm(x) * (1 + (table + time))

    assert launches(function, randn(TOKENS[1:]), randn(TOKENS, IMAGES)) == {"add": 1, "modulated_norm": 1}


def test_one_norm_with_two_modulations():
    def function(x, branch, first, second):
        normed = layer_norm(x + first * branch)
        return normed * (1 + first) + second, normed * (1 + second) + first

    inputs = randn(TOKENS, TOKENS, IMAGES, IMAGES)
    assert launches(function, [], inputs) == {"residual_norm": 1, "modulated_norm": 1}


@pytest.mark.parametrize("gate_shape", [IMAGES, TOKENS])
def test_sandwich(gate_shape):
    def function(inner, outer, x, branch, gate, scale):
        x = x + gate.tanh() * F.rms_norm(branch, VECTOR, inner, 1e-3)
        normed = F.rms_norm(x, VECTOR, outer, 1e-2) * (1.0 + scale)
        return x + scale.tanh() * F.rms_norm(normed.sin(), VECTOR, inner, 1e-3)

    found = launches(function, randn(VECTOR, VECTOR), randn(TOKENS, TOKENS, gate_shape, IMAGES))
    assert found == {"residual_norm": 1, "sin": 1, "gated_residual": 1}


def test_a_plain_add_joins_only_a_norm():
    def function(w, x, branch):
        x = x + branch
        return x + F.rms_norm(x, VECTOR, w, 1e-3).sin()

    assert launches(function, randn(VECTOR), randn(TOKENS, TOKENS)) == {
        "residual_norm": 1,
        "sin": 1,
        "add": 1,
    }


def test_a_scale_that_depends_on_the_sum_keeps_them_apart():
    def function(x, branch, gate):
        x = x + gate * branch
        return layer_norm(x) * (1 + x.amax(1, keepdim=True))

    found = launches(function, [], randn(TOKENS, TOKENS, IMAGES))
    assert found == {"gated_residual": 1, "amax": 1, "modulated_norm": 1}


def test_what_is_hoisted_stays_hoisted():
    def function(text, branch, gate, scale):
        return layer_norm(text + gate * branch) * (1 + scale), scale + text * gate

    found = launches(function, [], randn(TOKENS, TOKENS, IMAGES, TOKENS), conditioning=[0, 1, 2])
    assert found == {"modulated_norm": 1, "add": 1}


NOT_GATED = {
    "one gate a token": lambda x, y, gate: x + y * y[..., :1],
    "scaled add": lambda x, y, gate: torch.add(x, gate * y, alpha=2),
    "product is read": lambda x, y, gate: (x + (product := gate * y), product),
    "stream broadcasts": lambda x, y, gate: gate + x * y,
    "rotary table": lambda x, y, gate: x[None] + y[None] * x[None, :1],
}


@pytest.mark.parametrize("name", NOT_GATED)
def test_what_is_no_gated_residual_stays(name):
    assert matches("gated_residual", NOT_GATED[name], [], randn(TOKENS, TOKENS, IMAGES)) == 0


def test_a_unets_layer_norm_is_left_to_its_own_pass():
    def function(w, x, y):
        return F.layer_norm(x + y, VECTOR, w, w) * y

    assert launches(function, randn(VECTOR), randn(TOKENS, TOKENS)) == {"skip_layer_norm": 1, "mul": 1}


def islands(table, weight, x, branch, time):
    """Wan's: all in fp32, from and to 16 bits."""
    gate, scale, shift = (table.float() + time.float()).chunk(3, 1)
    x = (x.float() + branch * gate).type_as(x)
    x = x + F.layer_norm(x.float(), VECTOR, weight.float()).to(x.dtype).type_as(x).sin()
    return (layer_norm(x.float()) * (1 + scale) + shift).type_as(x)


def casts(table, weight, x, branch, time):
    """Z-Image's."""
    x = x + time[:, :1].tanh() * written_rms_norm(branch, weight)
    x = x + written_rms_norm(x, weight).sin()
    return written_rms_norm(x, weight) * (1.0 + time[:, 1:2])


@pytest.mark.parametrize("function", [islands, casts])
def test_in_16_bits_the_casts_go_too(function):
    def with_outliers(table, weight, x, *rest):
        return function(table, weight, x * outliers, *rest)

    outliers = torch.tensor([3000.0] + [1.0] * (C - 1), dtype=torch.bfloat16)
    weights, inputs = (
        [x.bfloat16() for x in randn(*each)] for each in [((3, C), VECTOR), (TOKENS, TOKENS, (2, 3, C))]
    )
    program = compiled(with_outliers, weights, inputs, relative_error=0.02)
    assert program.stages.step_ops == {"mul": 1, "residual_norm": 2, "sin": 1}
