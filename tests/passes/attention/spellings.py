"""The ways in which models write a norm on Q and K, and RoPE.

Each RoPE takes x, and two tables with an entry for each of its channels. It makes its own kind from those.
"""

import torch
import torch.nn.functional as F


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def library_rms(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-3)


def written_rms(x, weight):
    return (x * torch.rsqrt(wide(x).pow(2).mean(-1, keepdim=True) + 1e-3)).to(weight.dtype) * weight


def layer(x, weight):
    return F.layer_norm(wide(x), x.shape[-1:], wide(weight), wide(weight.flip(0)), 1e-3).to(x.dtype)


def no_norm(x, weight):
    return x


def stacked(x, cos, sin):
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (wide(x) * cos + wide(torch.stack([-second, first], -1).flatten(-2)) * sin).to(x.dtype)


def strided(x, cos, sin):
    return (sin * torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) + cos * x).to(x.dtype)


def sliced_halves(x, cos, sin):
    half = x.shape[-1] // 2
    return (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).to(x.dtype)


def unbound_halves(x, cos, sin):
    first, second = x.reshape(*x.shape[:-1], 2, -1).unbind(-2)
    return (wide(x) * cos + wide(torch.cat([-second, first], -1)) * sin).to(x.dtype)


def chunked_halves(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, -1), cos[..., ::2] * 2, sin[..., ::2] * 2
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def complex_product(x, cos, sin):
    numbers = torch.view_as_complex(wide(x).contiguous().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * torch.complex(cos[..., ::2], sin[..., ::2])).flatten(-2).type_as(x)


def assigned(x, cos, sin):
    (first, second), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos[..., 0::2], sin[..., 1::2]
    y = torch.empty_like(x)
    y[..., 0::2] = first * cos - second * sin
    y[..., 1::2] = first * sin + second * cos
    return y


def restacked(x, cos, sin):
    first, second, cos, sin = wide(x[..., 0::2]), wide(x[..., 1::2]), cos[..., 1::2], sin[..., 0::2]
    parts = first * cos - second * sin, first * sin + second * cos
    return torch.stack([part.to(x.dtype) for part in parts], -1).flatten(-2)


def matrices(x, cos, sin):
    table = torch.stack([cos, sin], -1).unflatten(-2, (-1, 2))
    pairs = wide(x).reshape(*x.shape[:-1], -1, 1, 2)
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).reshape(x.shape).type_as(x)


def summed_matrices(x, cos, sin):
    table = torch.stack([cos, sin], -1).unflatten(-2, (-1, 2))
    return (table * wide(x.reshape(*x.shape[:-1], -1, 1, 2))).sum(-1).reshape(x.shape).type_as(x)


def with_an_empty_rest(x, cos, sin):
    return torch.cat([sliced_halves(x, cos, sin), x[..., x.shape[-1] :]], -1)


def partial(x, cos, sin):
    return torch.cat([sliced_halves(x[..., :4], cos[..., :4], sin[..., :4]), x[..., 4:]], -1)


def no_rope(x, cos, sin):
    return x


NORMS = [library_rms, written_rms, layer]
ROPES = [
    stacked,
    strided,
    sliced_halves,
    unbound_halves,
    chunked_halves,
    complex_product,
    assigned,
    restacked,
    matrices,
    summed_matrices,
    with_an_empty_rest,
    partial,
]
