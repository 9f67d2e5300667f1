import math
from unittest import mock

import torch

from compilefast.ops.linear import linear_geglu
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


def _linear_gated(x, value_weight, gate_weight, bias, activation):
    both = torch.nn.functional.linear(x, torch.cat([value_weight, gate_weight]), bias)
    return _gated(*both.chunk(2, -1), activation)


def _linear_gated_at_any_size(*args):
    with mock.patch.object(linear_geglu, "library_is_faster", return_value=False):
        return linear_geglu.linear_gated(*args)


def linear_gated_call(draw, shape, width, order=(0, 2), bias=False, activation="silu"):
    """`order` picks the value's weight and the gate's: of three in one tensor, and one with other strides."""
    std = shape[-1] ** -0.5
    weights = [*draw(3, width, shape[-1], std=std), draw(width, shape[-1] + 8, std=std)[:, 8:]]
    args = draw(*shape), *(weights[index] for index in order), draw(2 * width) if bias else None, activation
    return Call(_linear_gated_at_any_size, args, _linear_gated, "linear_geglu")


ODD_CASES = by_name(
    [
        (gated_call, (3, 7, 320), {}),
        (gated_call, (9, 77), {"halves": True, "std": 30.0}),
        (gated_call, (2, 5, 264), {"activation": "gelu_tanh", "halves": True}),
        (gated_call, (9, 85), {"activation": "gelu_tanh", "std": 3000.0}),
        (gated_call, (300,), {"activation": "gelu"}),
        (linear_gated_call, (2, 70, 72), {"width": 136}),
        (linear_gated_call, (9, 520), {"width": 24, "order": (2, 0), "bias": True}),
        (linear_gated_call, (9, 2056), {"width": 8, "order": (3, 0), "activation": "gelu_tanh"}),
    ]
)


def model_cases(side):
    """The feed-forward layers of Z-Image, FLUX.2 and T5-XXL."""
    return by_name(
        [
            (gated_call, (1, side * side + 32, 10240), {}),
            (linear_gated_call, (1, side * side + 64, 3840), {"width": 10240, "order": (2, 0)}),
            (gated_call, (1, side * side // 4, 18432), {"halves": True}),
            (gated_call, (2, 4 * side, 10240), {"activation": "gelu_tanh"}),
        ]
    )
