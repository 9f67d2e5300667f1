"""Seeded random programs, made of the pieces that passes look for, in orders that no model has."""

import random

import pytest
import torch
import torch.nn.functional as F

from compilefast.passes import PASS_NAMES
from tests.passes.helpers import compiled, randn

C = 8
WEIGHTS = {
    "conv": (C, C, 3, 3),
    "point": (C, C, 1, 1),
    "wide": (C, 2 * C, 1, 1),
    "matrix": (C, C),
    "other": (C, C),
    "gate": (2 * C, C),
    "down": (2, C),
    "up": (C, 2),
    "bias": (C,),
    "scale": (C,),
}


def on_tokens(function):
    def step(w, x, y, time):
        return function(w, x.permute(0, 2, 3, 1), y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    return step


def transformer(w, x, y):
    stream = F.linear(x, w["matrix"], w["bias"])
    for _ in range(2):
        stream = F.linear(F.layer_norm(stream, (C,), w["scale"]) * y, w["other"], w["scale"]) + stream
    return stream


def geglu(w, x, y):
    value, gate = F.linear(x, w["gate"]).chunk(2, dim=-1)
    return value * F.gelu(gate)


def write_to_view(w, x, y, time):
    copy = x * 2
    earlier_view = copy[:, 1:5]
    copy[:, :3] += y[:, :3]
    return copy.relu_() + earlier_view.sum(1, keepdim=True)


STEPS = [
    lambda w, x, y, time: F.conv2d(x, w["conv"], w["bias"], padding=1),
    lambda w, x, y, time: F.conv2d(x, w["point"], w["bias"]),
    lambda w, x, y, time: F.conv2d(F.group_norm(torch.cat([x, y], 1), 4), w["wide"]),
    lambda w, x, y, time: F.group_norm(x, 2, w["scale"], w["bias"]),
    lambda w, x, y, time: F.silu(x),
    lambda w, x, y, time: x + y,
    lambda w, x, y, time: (x + y) / 1.0,
    lambda w, x, y, time: x + F.linear(time, w["matrix"], w["bias"])[:, :, None, None],
    write_to_view,
    on_tokens(transformer),
    on_tokens(geglu),
    on_tokens(lambda w, x, y: F.layer_norm(x + y, (C,), w["scale"], w["bias"])),
    on_tokens(lambda w, x, y: F.linear(x, w["matrix"]) * F.linear(x, w["other"]).tanh()),
    on_tokens(lambda w, x, y: F.linear(x, w["other"]) + F.linear(F.linear(x, w["down"]), w["up"]) * 0.5),
    on_tokens(lambda w, x, y: x + w["bias"]),
]


@pytest.mark.parametrize("seed", range(200))
def test_passes_keep_the_numbers(seed):
    def function(*tensors):
        rng = random.Random(seed)
        weights = dict(zip(WEIGHTS, tensors, strict=False))
        *values, time = tensors[len(WEIGHTS) :]
        for _ in range(10):
            x = values[-1] if rng.random() < 0.7 else rng.choice(values)
            values.append(rng.choice(STEPS)(weights, x, rng.choice(values), time))
        return values[-1] * 2, rng.choice(values) * 3

    rng = random.Random(seed)
    image = (rng.randint(1, 2), C, rng.choice([1, 3, C]), rng.choice([1, 5, C]))
    weights = [weight / 3 for weight in randn(*WEIGHTS.values())]
    disable = rng.sample(PASS_NAMES, rng.choice([0, 0, 2]))
    program = compiled(function, weights, randn(image, image, (image[0], C)), [seed % 3], disable)
    assert not set(program.rewrites) & set(disable)
