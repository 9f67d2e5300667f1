"""Seeded random programs, made of the pieces that passes look for, in orders that no model has."""

import contextlib
import functools
import random
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from compilefast.ops import fp8
from compilefast.ops.fp8 import quantize
from compilefast.passes import PASSES
from compilefast.passes.conv import upsample_conv, winograd_conv
from tests.passes.attention import steps as attention_steps
from tests.passes.helpers import compiled, randn
from tests.passes.linear import steps as linear_steps
from tests.passes.norm import steps as norm_steps

SEEDS = range(160)


def weight_shapes(channels):
    return {
        "conv": (channels, channels, 3, 3),
        "point": (channels, channels, 1, 1),
        "wide": (channels, 2 * channels, 1, 1),
        "matrix": (channels, channels),
        "other": (channels, channels),
        "gate": (2 * channels, channels),
        "down": (2, channels),
        "up": (channels, 2),
        "bias": (channels,),
        "scale": (channels,),
        "wide_scale": (2 * channels,),
    }


def on_tokens(function):
    def step(w, x, y):
        return function(w, x.permute(0, 2, 3, 1), y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    return step


def layer_norm(w, x):
    return F.layer_norm(x, x.shape[-1:], w.scale, w.bias)


def transformer(w, x, y):
    stream = F.linear(x, w.matrix, w.bias)
    for _ in range(2):
        stream = F.linear(F.layer_norm(stream, x.shape[-1:], w.scale) * y, w.other, w.scale) + stream
    return stream


def geglu(w, x, y):
    value, gate = F.linear(x, w.gate).chunk(2, dim=-1)
    return value * F.gelu(gate)


def attention(w, x, context):
    tokens = x.flatten(1, 2)
    context = tokens if context is None else context
    projected = F.linear(tokens, w.matrix), F.linear(context, w.other), F.linear(context, w.matrix, w.bias)
    heads = (part.view(*part.shape[:2], 1, -1).transpose(1, 2) for part in projected)
    return F.linear(F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape), w.other)


def conv(w, x):
    return F.conv2d(x, w.conv, w.bias, padding=1)


def causal(w, x, y):
    """With `y` as the cached frame."""
    frames = F.pad(torch.cat([y[:, :, None], x[:, :, None]], 2), (1, 1, 1, 1, 1, 0))
    return F.conv3d(frames, torch.stack([w.conv, w.conv.flip(0), -w.conv], 2), w.bias)[:, :, -1]


def write_to_view(w, x, y):
    copy = x * 2
    earlier_view = copy[:, 1:5]
    copy[:, :3] += y[:, :3]
    return copy.relu_() + earlier_view.sum(1, keepdim=True)


# Each takes the weights and the other inputs by name, and two maps. It returns a map of their shape.
STEPS = [
    lambda w, x, y: conv(w, x),
    lambda w, x, y: conv(w, F.silu(F.group_norm(x, 2, w.scale, w.bias))),
    lambda w, x, y: F.avg_pool2d(conv(w, F.interpolate(x, scale_factor=2.0)), 2),
    lambda w, x, y: F.conv2d(x, w.point, w.bias),
    lambda w, x, y: F.conv2d(x, w.point, w.bias) * w.strength,
    lambda w, x, y: F.conv2d(F.group_norm(torch.cat([x, y], 1), 4), w.wide),
    lambda w, x, y: F.conv2d(F.group_norm(torch.cat([x, y], 1), 4, w.wide_scale, w.wide_scale), w.wide),
    lambda w, x, y: F.group_norm(x, 2, w.scale, w.bias),
    lambda w, x, y: F.silu(x),
    lambda w, x, y: x + y,
    lambda w, x, y: (x + y) / 1.0,
    lambda w, x, y: x + F.linear(w.time, w.matrix, w.bias)[:, :, None, None],
    write_to_view,
    causal,
    lambda w, x, y: F.silu(F.normalize(x, dim=1) * 3.0 * w.scale[:, None, None]),
    on_tokens(transformer),
    on_tokens(geglu),
    on_tokens(lambda w, x, y: y + F.linear(geglu(w, layer_norm(w, x), y), w.other, w.bias)),
    on_tokens(lambda w, x, y: attention(w, x, None)),
    on_tokens(lambda w, x, y: attention(w, layer_norm(w, x), w.prompt)),
    on_tokens(lambda w, x, y: layer_norm(w, x + y)),
    on_tokens(lambda w, x, y: F.linear(x, w.matrix) * F.linear(x, w.other).tanh()),
    on_tokens(lambda w, x, y: F.linear(x, w.other) + F.linear(F.linear(x, w.down), w.up) * 0.5),
    on_tokens(lambda w, x, y: x + w.bias),
    *map(on_tokens, (*attention_steps.STEPS, *linear_steps.STEPS, *norm_steps.STEPS)),
]


@contextlib.contextmanager
def small_and_exact(winograd):
    """Small layers count as worth rewriting. FP8 gets fp32's bits, so that its rounding hides no mistake."""
    with (
        mock.patch.multiple(winograd_conv, MIN_CHANNELS=1 if winograd else 1000, MIN_TILES=1),
        mock.patch.object(upsample_conv, "MIN_INPUT_PIXELS", 1),
        mock.patch.multiple(fp8, why_unfit=lambda device=None: None, E4M3=torch.float32),
        mock.patch.object(quantize, "E4M3", torch.float32),
    ):
        yield


@functools.cache
def check_program(seed):
    """Returns the passes that were disabled, and those that fired."""
    rng = random.Random(seed)
    batch, channels = rng.randint(1, 2), rng.choice([8, 64])  # Some passes take nothing narrower than 64.
    image = (batch, channels, rng.choice([1, 3, 8]), rng.choice([1, 5, 8]))
    shapes = weight_shapes(channels)
    others = {"time": (batch, channels), "prompt": (batch, 7, channels), "strength": ()}

    def function(*tensors):
        rng = random.Random(seed)
        named, values = SimpleNamespace(**dict(zip(shapes | others, tensors, strict=False))), [*tensors[-2:]]
        for _ in range(8):
            x = values[-1] if rng.random() < 0.7 else rng.choice(values)
            values.append(rng.choice(STEPS)(named, x, rng.choice(values)))
        return values[-1] * 2, (rng.choice(values) * 3)[:, :, None]

    weights = [w / (w[0].numel() ** 0.5 if w.ndim > 1 else 3) for w in randn(*shapes.values())]
    inputs = randn(*others.values(), image, image)
    lasting = [index for index in range(len(inputs)) if rng.random() < (0.6 if index < len(others) else 0.2)]
    disable = rng.sample([each.name for each in PASSES], rng.choice([0, 0, 2]))
    options = {"precision": "fp8", "relative_error": 1e-4} if seed % 2 else {}
    with small_and_exact(winograd=seed % 5 == 0):
        program = compiled(function, weights, inputs, lasting, disable, **options)
    return set(disable), set(program.rewrites)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_passes_keep_the_numbers(seed):
    disabled, fired = check_program(seed)
    assert not disabled & fired


@pytest.mark.slow
def test_every_pass_fires_in_several_programs():
    fired = Counter(name for seed in SEEDS for name in check_program(seed)[1])
    assert [each.name for each in PASSES if fired[each.name] < 3] == []
