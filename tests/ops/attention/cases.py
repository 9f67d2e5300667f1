"""Calls of the self-attention ops."""

from unittest import mock

import torch

from compilefast.ops.attention import short_attention
from compilefast.ops.attention.padded_attention import key_lengths, padded_attention
from compilefast.ops.attention.self_attention import guided_self_attention, self_attention
from compilefast.ops.attention.wide_attention import wide_attention
from tests.ops.attention import norm_rope_cases
from tests.ops.cases import Call, _attention, by_name


def _by_query_blocks(q, k, v, heads, scale):
    """Spares the float64 scores of a whole image."""
    return torch.cat([_attention(some, k, v, heads, scale) for some in q.split(512, 1)], 1)


def _packed(draw, batch, tokens, width):
    return draw(batch, tokens, 3 * width).chunk(3, -1)


def _never_short(*args):
    with mock.patch.object(short_attention, "is_faster", return_value=False):
        return self_attention(*args)


def _always_short(*args):
    with mock.patch.object(short_attention, "is_faster", return_value=True):
        return self_attention(*args)


def self_attention_call(draw, batch, tokens, heads, head_size, sharpness=1.0):
    args = (*_packed(draw, batch, tokens, heads * head_size), heads, sharpness * head_size**-0.5)
    return Call(_never_short, args, _by_query_blocks, "self_attention")


def share_attention_call(draw, batch, queries, keys, heads, head_size):
    """A rank's queries over all keys, which lie as they are received: with the tokens outermost."""
    q = _packed(draw, batch, queries, heads * head_size)[0]
    k, v = draw(keys, batch, 2 * heads * head_size).transpose(0, 1).chunk(2, -1)
    return Call(_never_short, (q, k, v, heads, head_size**-0.5), _by_query_blocks, "self_attention")


def attention_128_call(draw, batch, tokens, heads):
    """Heads of 128, by the op that never leaves a size to the library."""
    return self_attention_call(draw, batch, tokens, heads, 128)._replace(op=guided_self_attention)


def guided_attention_call(draw, batch, tokens, heads, head_size, differing=None):
    """The batch's halves are equal, but for the last value of the operand with index `differing`."""
    call = self_attention_call(draw, batch, tokens, heads, head_size)
    for index, operand in enumerate(call.args[:3]):
        operand[batch // 2 :] = operand[: batch // 2]
        if index == differing:
            operand[-1, -1, -1] += 8
    return call._replace(op=guided_self_attention)


def sharp_attention_call(draw, batch, tokens, head_size):
    """The scores grow from query to query, from about 1 to 1e9."""
    call = self_attention_call(draw, batch, tokens, 1, head_size)
    q, k, *_ = call.args
    q *= torch.logspace(-4, 4, tokens, device=q.device)[:, None]
    k *= 1e4
    return call


def short_attention_call(draw, batch, tokens, heads, kind="plain"):
    call = {
        "plain": lambda: self_attention_call(draw, batch, tokens, heads, 64),
        "sharp": lambda: sharp_attention_call(draw, batch, tokens, 64),
        "share": lambda: share_attention_call(draw, batch, tokens // 3, tokens, heads, 64),
    }[kind]()
    return call._replace(op=_always_short, kernel="short_self_attention")


def wide_attention_call(draw, batch, tokens, width=512, sharpness=1.0):
    args = (*_packed(draw, batch, tokens, width), sharpness * width**-0.5)
    return Call(wide_attention, args, lambda q, k, v, scale: _by_query_blocks(q, k, v, 1, scale), "attention")


def _masked(q, k, v, mask, lengths, heads, scale):
    q, k, v = (tensor.unflatten(-1, (heads, -1)) for tensor in (q, k, v))
    odds = (torch.einsum("blhd,bshd->bhls", q, k) * scale + mask).softmax(-1)
    odds = odds.masked_fill(mask.isneginf().all(-1, keepdim=True), 0)
    return torch.einsum("bhls,bshd->blhd", odds, v).flatten(2)


def padded_attention_call(draw, batch, queries, heads, head_size, keys, spans, fill=-1e4, outlier=None):
    """Each mask keeps one span of keys. The last key's first channel may be an `outlier`."""
    q, k, v = (draw(batch, tokens, heads * head_size) for tokens in (queries, keys, keys))
    mask = draw(len(spans), 1, 1, keys)
    for row, (start, stop) in zip(mask, spans, strict=True):
        row[..., :start] = row[..., stop:] = fill
    if outlier:
        k[:, -1, 0] = outlier
    args = q, k, v, mask, key_lengths(k, heads), heads, head_size**-0.5
    return Call(padded_attention, args, _masked, "padded_cross_attention")


_PADDED = {"queries": 70, "heads": 2, "head_size": 72, "keys": 150}
ODD_CASES = norm_rope_cases.ODD_CASES | by_name(
    [
        (self_attention_call, 1, {"tokens": 5, "heads": 2, "head_size": 64, "sharpness": 3.0}),
        (self_attention_call, 1, {"tokens": 650, "heads": 1, "head_size": 64, "sharpness": 30.0}),
        (self_attention_call, 1, {"tokens": 256, "heads": 3, "head_size": 64}),
        (self_attention_call, 3, {"tokens": 200, "heads": 1, "head_size": 40}),
        (self_attention_call, 2, {"tokens": 400, "heads": 1, "head_size": 72}),
        (self_attention_call, 1, {"tokens": 9, "heads": 5, "head_size": 72, "sharpness": 3.0}),
        (attention_128_call, 1, {"tokens": 400, "heads": 2}),
        (guided_attention_call, 2, {"tokens": 70, "heads": 2, "head_size": 72}),
        (padded_attention_call, 2, _PADDED | {"spans": [(0, 8), (0, 150)]}),
        (padded_attention_call, 2, _PADDED | {"spans": [(70, 129), (0, 0)], "fill": -torch.inf}),
        (padded_attention_call, 2, _PADDED | {"spans": [(0, 9)], "fill": -200, "outlier": 3e3}),
        (padded_attention_call, 1, _PADDED | {"spans": [(0, 65)], "head_size": 40}),
        (sharp_attention_call, 1, {"tokens": 300, "head_size": 64}),
        *[
            (guided_attention_call, 2, {"tokens": 70, "heads": 1, "head_size": 40, "differing": operand})
            for operand in range(3)
        ],
        (guided_attention_call, 4, {"tokens": 130, "heads": 2, "head_size": 40}),
        (short_attention_call, 1, {"tokens": 5, "heads": 3}),
        (short_attention_call, 1, {"tokens": 256, "heads": 1, "kind": "sharp"}),
        (short_attention_call, 2, {"tokens": 210, "heads": 2, "kind": "share"}),
        (wide_attention_call, 3, {"tokens": 100, "width": 264}),
        (wide_attention_call, 1, {"tokens": 300, "sharpness": 30.0}),
        (share_attention_call, 2, {"queries": 70, "keys": 300, "heads": 1, "head_size": 64}),
        (share_attention_call, 1, {"queries": 260, "keys": 9, "heads": 2, "head_size": 40}),
    ]
)


def model_cases(side):
    table = [(wide_attention_call, 1, {"tokens": side**2})]
    for heads, size, shrink in [(8, 40, 1), (5, 64, 1), (10, 64, 2), (20, 64, 4), (20, 64, 8)]:
        options = {"tokens": (side // shrink) ** 2, "heads": heads, "head_size": size}
        table.append((self_attention_call, 2, options))
        if shrink == 1:
            table += [(guided_attention_call, 2, options | {"differing": operand}) for operand in (None, 2)]
    table.append((self_attention_call, 2, {"tokens": side**2 + 333, "heads": 24, "head_size": 64}))  # SD3.5
    table.append((self_attention_call, 2, {"tokens": side**2, "heads": 16, "head_size": 72}))  # PixArt
    table.append((short_attention_call, 1, {"tokens": (side // 4) ** 2, "heads": 20}))  # SDXL-Turbo
    prompts = {"keys": 300, "spans": [(0, 8), (0, 140)]}
    table.append((padded_attention_call, 2, {"queries": side**2, "heads": 16, "head_size": 72} | prompts))
    table.append((attention_128_call, 1, {"tokens": side**2 + 64, "heads": 30}))  # Z-Image
    for batch, heads, keys in [
        (1, 10, 4 * side**2),
        (1, 20, side**2),
        (2, 20, side**2 + 12),
    ]:  # one of 4 patches
        table.append(
            (
                share_attention_call,
                batch,
                {"queries": keys // 4, "keys": keys, "heads": heads, "head_size": 64},
            )
        )
    return by_name(table) | norm_rope_cases.model_cases(side)
