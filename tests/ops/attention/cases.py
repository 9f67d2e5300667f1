"""Calls of the self-attention ops."""

import torch

from compilefast.ops.attention.self_attention import guided_self_attention, self_attention
from compilefast.ops.attention.wide_attention import wide_attention
from tests.ops.attention import norm_rope_cases
from tests.ops.cases import Call, _attention, by_name


def _by_query_blocks(q, k, v, heads, scale):
    """Spares the float64 scores of a whole image."""
    return torch.cat([_attention(some, k, v, heads, scale) for some in q.split(512, 1)], 1)


def _packed(draw, batch, tokens, width):
    return draw(batch, tokens, 3 * width).chunk(3, -1)


def self_attention_call(draw, batch, tokens, heads, head_size, sharpness=1.0):
    args = (*_packed(draw, batch, tokens, heads * head_size), heads, sharpness * head_size**-0.5)
    return Call(self_attention, args, _by_query_blocks, "self_attention")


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


def wide_attention_call(draw, batch, tokens, width=512, sharpness=1.0):
    args = (*_packed(draw, batch, tokens, width), sharpness * width**-0.5)
    return Call(wide_attention, args, lambda q, k, v, scale: _by_query_blocks(q, k, v, 1, scale), "attention")


ODD_CASES = norm_rope_cases.ODD_CASES | by_name(
    [
        (self_attention_call, 1, {"tokens": 5, "heads": 2, "head_size": 64, "sharpness": 3.0}),
        (self_attention_call, 1, {"tokens": 650, "heads": 1, "head_size": 64, "sharpness": 30.0}),
        (self_attention_call, 1, {"tokens": 256, "heads": 3, "head_size": 64}),
        (self_attention_call, 3, {"tokens": 200, "heads": 1, "head_size": 40}),
        (sharp_attention_call, 1, {"tokens": 300, "head_size": 64}),
        *[
            (guided_attention_call, 2, {"tokens": 70, "heads": 1, "head_size": 40, "differing": operand})
            for operand in range(3)
        ],
        (guided_attention_call, 4, {"tokens": 130, "heads": 2, "head_size": 40}),
        (wide_attention_call, 3, {"tokens": 100, "width": 264}),
        (wide_attention_call, 1, {"tokens": 300, "sharpness": 30.0}),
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
    return by_name(table) | norm_rope_cases.model_cases(side)
