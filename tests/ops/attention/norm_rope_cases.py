"""Calls of `norm_rope`."""

import torch

from compilefast.ops.attention.norm_rope import Form, norm_rope
from tests.ops.cases import Call, by_name


def _prepared(x, weight, bias, cos, sin, form):
    rows = x if form.across_heads else x.unflatten(-1, (-1, form.head_size))
    if form.norm == "layer":
        rows = rows - rows.mean(-1, keepdim=True)
    if form.norm:
        rows = rows / (rows.square().mean(-1, keepdim=True) + form.eps).sqrt()
    rows = rows * (1 if weight is None else weight) + (0 if bias is None else bias)
    heads = rows.reshape(*x.shape[:2], -1, form.head_size)
    y = heads.clone()
    if cos is not None:
        pair = torch.arange(cos.shape[-1] // 2, device=x.device)
        i, j = (pair, pair + len(pair)) if form.rotation == "halves" else (2 * pair, 2 * pair + 1)
        first_sin, second_cos = (j, i) if form.rotation == "complex" else (i, j)
        y[..., i] = heads[..., i] * cos[..., i] - heads[..., j] * sin[..., first_sin]
        y[..., j] = heads[..., j] * cos[..., second_cos] + heads[..., i] * sin[..., j]
    return y.flatten(2)


def _norm_rope(*args):
    *operands, form = args
    joint = [], [], []
    for start in range(0, len(operands), 9):
        q, k, v, q_weight, k_weight, q_bias, k_bias, cos, sin = operands[start : start + 9]
        joint[0].append(_prepared(q, q_weight, q_bias, cos, sin, form))
        joint[1].extend([] if k is None else [_prepared(k, k_weight, k_bias, cos, sin, form)])
        joint[2].extend([] if v is None else [v])
    return tuple(torch.cat(parts, 1) for parts in joint if parts)


def norm_rope_call(
    draw, tokens, heads, size, batch=1, norm="rms", across=False, affine="w", rotation="neighbours",
    turned=None, still=None, table="", table_dtype=torch.float32, mean=0.0,
):  # fmt: skip
    """`tokens` has a count for each stream, and `heads` one for Q, K and V, which are slices of one tensor.

    The stream with index `still` has no tables. They vary by image if `table` has a b, and by head for an h.
    """
    widths = [count * size for count in heads]
    spans = [width and (width if across else size) for width in widths[:2]]
    args = []
    for index, count in enumerate(tokens):
        packed = draw(batch, count + 1, sum(widths), mean=mean)[:, 1:]
        args += [part if part.numel() else None for part in packed.split(widths, -1)]
        args += [draw(span) if norm and span and kind in affine else None for kind in "wb" for span in spans]
        shape = (batch if "b" in table else 1, count, heads[0] if "h" in table else 1, turned or size)
        args += [draw(*shape).to(table_dtype) if rotation and index != still else None for _ in range(2)]
    return Call(norm_rope, (*args, Form(size, norm, across, 1e-6, rotation)), _norm_rope, "norm_rope")


ODD_CASES = by_name(
    [
        (norm_rope_call, (2, 3), {"heads": (5, 5, 5), "size": 128, "batch": 2}),
        (norm_rope_call, (1, 2), {"heads": (3, 3, 3), "size": 72, "rotation": "complex", "still": 0}),
        (norm_rope_call, (3,), {"heads": (9, 9, 0), "size": 40, "across": True, "batch": 2, "table": "bh"}),
        (norm_rope_call, (2, 1), {"heads": (2, 2, 2), "size": 64, "rotation": None, "norm": None}),
        (norm_rope_call, (2,), {"heads": (6, 0, 0), "size": 128, "across": True, "rotation": None}),
        (
            norm_rope_call,
            (3,),
            {"heads": (6, 2, 0), "size": 128, "rotation": "halves", "table": "b", "batch": 2},
        ),
        (norm_rope_call, (2, 2), {"heads": (3, 0, 3), "size": 10, "affine": "", "turned": 6, "still": 1}),
        (norm_rope_call, (2,), {"heads": (2, 2, 0), "size": 64, "norm": None, "table_dtype": torch.float64}),
        (
            norm_rope_call,
            (1, 2),
            {
                "heads": (3, 3, 0),
                "size": 72,
                "norm": "layer",
                "affine": "wb",
                "rotation": "halves",
                "turned": 36,
            },
        ),
        (
            norm_rope_call,
            (3,),
            {"heads": (5, 5, 0), "size": 96, "norm": "layer", "affine": "wb", "across": True, "mean": 30.0},
        ),
    ]
)


def transformer_calls(tokens):
    """As the published models call it, for an image of that many tokens."""
    wan = {"size": 128, "across": True}
    table = {
        "flux-double": ((512, tokens), {"heads": (24, 24, 24), "size": 128}),
        "flux-single": ((512 + tokens,), {"heads": (24, 24, 0), "size": 128}),
        "sd35": ((tokens, 333), {"heads": (24, 24, 24), "size": 64, "batch": 2, "rotation": None}),
        "wan": ((2 * tokens,), {"heads": (12, 12, 0), "rotation": "complex", **wan}),
        "wan-cross": ((2 * tokens,), {"heads": (12, 0, 0), "rotation": None, **wan}),
        "qwen-image": ((37, tokens), {"heads": (24, 24, 24), "size": 128, "rotation": "complex"}),
        "z-image": ((tokens + 32,), {"heads": (30, 30, 0), "size": 128, "rotation": "complex", "table": "b"}),
        "cogvideox": (
            (226, tokens),
            {"heads": (48, 48, 0), "size": 64, "norm": "layer", "affine": "wb", "still": 0},
        ),
        "qwen3": ((tokens // 8 + 1,), {"heads": (32, 8, 0), "size": 128, "rotation": "halves"}),
    }
    return {name: (norm_rope_call, *entry) for name, entry in table.items()}


def model_cases(side):
    return by_name(transformer_calls(side**2).values())
