"""Pieces of transformer blocks for the random programs."""

import torch
import torch.nn.functional as F

from compilefast.passes.linear.joined_linear import MIN_ROWS


def with_lora(w, x, weight):
    """The up-projection depends on an input, so it cannot be merged."""
    return F.linear(x, weight, w.bias) + F.linear(F.linear(x, w.down), w.up * w.strength) * 0.5


def joined(w, x, y):
    tokens = torch.cat([part.expand(MIN_ROWS, *part.shape) for part in (x, y)], -1)
    return F.linear(tokens, w.wide.flatten(1), w.bias).mean(0)


def swiglu_of_halves(w, x, y):
    gate, value = F.linear(x, w.gate).chunk(2, dim=-1)
    return F.silu(gate) * value


STEPS = [
    lambda w, x, y: F.gelu(F.linear(x, w.matrix, w.bias), approximate="tanh"),
    lambda w, x, y: F.gelu(with_lora(w, x, w.other), approximate="tanh"),
    lambda w, x, y: F.linear(y, w.other) * F.gelu(F.linear(x, w.matrix), approximate="tanh"),
    swiglu_of_halves,
    joined,
]
