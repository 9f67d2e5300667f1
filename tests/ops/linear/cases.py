import math

import torch

from compilefast.ops.linear.geglu import gated
from tests.ops.cases import Call, by_name

GATES = {
    "silu": torch.sigmoid,
    "gelu": lambda x: (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def _gated(value, gate, activation):
    return value * gate * GATES[activation](gate)


def gated_call(draw, shape, activation="silu", halves=False, std=2.0):
    if halves:
        gate, value = draw(*shape[:-1], 2 * shape[-1], std=std).chunk(2, -1)
    else:
        gate, value = draw(*shape, std=std), draw(*shape)
    return Call(gated, (value, gate, activation), _gated, "swiglu")


ODD_CASES = by_name(
    [
        (gated_call, (3, 7, 320), {}),
        (gated_call, (9, 77), {"halves": True, "std": 30.0}),
        (gated_call, (2, 5, 264), {"activation": "gelu_tanh", "halves": True}),
        (gated_call, (9, 85), {"activation": "gelu_tanh", "std": 3000.0}),
        (gated_call, (300,), {"activation": "gelu"}),
    ]
)


def model_cases(side):
    """The feed-forward layers of Z-Image, FLUX.2 and T5-XXL."""
    return by_name(
        [
            (gated_call, (1, side * side + 32, 10240), {}),
            (gated_call, (1, side * side // 4, 18432), {"halves": True}),
            (gated_call, (2, 4 * side, 10240), {"activation": "gelu_tanh"}),
        ]
    )
