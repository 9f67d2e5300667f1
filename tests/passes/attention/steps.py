"""Pieces of transformer blocks for the random programs."""

import functools

import torch
import torch.nn.functional as F

from tests.passes.attention import spellings


def joint_attention(w, x, y, norm, rope):
    """Over the prompt and the map, in one head."""

    def project(weight, norm):
        streams = (F.linear(tokens, weight, w.bias) for tokens in (w.prompt, x.flatten(1, 2)))
        return torch.cat([norm(stream[:, :, None], w.scale) for stream in streams], 1)

    q, k, v = project(w.matrix, norm), project(w.other, norm), project(w.other.t(), spellings.no_norm)
    angles = torch.cat([w.prompt, y.flatten(1, 2)], 1)[:, :, None]
    q, k = (rope(part, angles.cos(), angles.sin()) for part in (q, k))
    mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)))
    return F.linear(mixed.transpose(1, 2).flatten(2)[:, w.prompt.shape[1] :], w.other, w.bias).view(x.shape)


def masked_attention(w, x, y):
    """Over the prompt, with a mask that depends on it."""
    q, context = F.linear(x.flatten(1, 2), w.matrix)[:, None], w.prompt[:, None]
    mask = (context[..., 0] > -0.5)[:, :, None].expand(-1, -1, q.shape[2], -1)
    return F.scaled_dot_product_attention(q, context, context, mask).view(x.shape)


STEPS = [
    masked_attention,
    functools.partial(joint_attention, norm=spellings.library_rms, rope=spellings.stacked),
    functools.partial(joint_attention, norm=spellings.written_rms, rope=spellings.assigned),
]
