"""Pieces of transformer blocks for the random programs."""

import torch
import torch.nn.functional as F


def _modulation(w, layer):
    return F.linear(w.time, layer)[:, None, None]


def adaptive_block(w, x, y):
    normed = F.layer_norm(x, x.shape[-1:]) * (1 + _modulation(w, w.matrix)) + _modulation(w, w.other)
    hidden = F.gelu(F.linear(normed, w.matrix, w.bias), approximate="tanh") + F.linear(normed, w.other)
    return x + _modulation(w, w.other) * F.linear(hidden, w.other, w.bias)


def sandwich_block(w, x, y):
    normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2) * w.scale
    hidden = F.silu(F.linear(normed, w.matrix)) * F.linear(normed, w.other)
    return x + _modulation(w, w.matrix).tanh() * F.rms_norm(
        F.linear(hidden, w.matrix), x.shape[-1:], w.bias, 1e-2
    )


def tabled_norm(w, x, y):
    gate, scale = (w.down[:, None] + w.time[:, None, None]).chunk(2, 1)
    return F.layer_norm(x + gate * y, x.shape[-1:], w.scale, eps=1e-2) * (1 + scale) + gate


STEPS = [adaptive_block, sandwich_block, tabled_norm]
