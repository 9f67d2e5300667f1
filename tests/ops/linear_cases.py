"""Calls of the GEMMs that take a LayerNorm's place or work in FP8, each with the ops that feed it."""

from unittest import mock

import torch

from compilefast.ops import matmul
from compilefast.ops.cross_attention import fp8_cross_attention
from compilefast.ops.fold_norm import fold_norm
from compilefast.ops.fp8 import quantize_rows
from compilefast.ops.fp8_linear import fp8_linear, fp8_linear_geglu, fp8_linear_into
from compilefast.ops.layer_norm import fp8_layer_norm
from compilefast.ops.library import in_e4m3_range
from compilefast.ops.normed_linear import normed_linear, normed_linear_geglu
from tests.ops.cases import Call, _attention, _geglu, _skip_layer_norm, _sum, by_name

EPS = 1e-5


def _norm(draw, shape, bare=False, mean=0.0):
    """x, gain, offset and pre-bias."""
    return draw(*shape, mean=mean), *(None if bare else draw(shape[-1]) for _ in range(3))


def _normed_product(x, gain, offset, pre_bias, weight, bias):
    return _sum(_skip_layer_norm(x, gain, offset, EPS, pre_bias)[0] @ weight.T, bias)


def normed_linear_call(draw, shape, width, bare=False, mean=0.0):
    def op(x, gain, offset, pre_bias, weight, bias):
        return normed_linear(x, pre_bias, EPS, *fold_norm(weight, bias, gain, offset, pre_bias))

    layer = draw(width, shape[-1], std=shape[-1] ** -0.5), None if bare else draw(width)
    return Call(op, (*_norm(draw, shape, bare, mean), *layer), _normed_product, "matmul")


def normed_geglu_call(draw, shape, width=None, keeps_x=False):
    def op(x, gain, offset, pre_bias, weight, bias):
        return normed_linear_geglu(
            x, pre_bias, EPS, *fold_norm(weight, bias, gain, offset, pre_bias), keeps_x
        )

    def formula(x, *rest):
        return torch.cat([_geglu(_normed_product(x, *rest)), *[x] * keeps_x], -1)

    outputs = 2 * (width or 4 * shape[-1])
    layer = draw(outputs, shape[-1], std=shape[-1] ** -0.5), draw(outputs)
    return Call(op, (*_norm(draw, shape), *layer), formula, "matmul" if keeps_x else "")


def fp8_projection_call(draw, shape, width, bare=False):
    def op(x, gain, offset, pre_bias, weight, bias):
        return fp8_linear(
            *fp8_layer_norm(x, gain, offset, EPS, pre_bias), *quantize_rows(weight), bias, x.dtype
        )

    return normed_linear_call(draw, shape, width, bare)._replace(op=op, kernel="")


def fp8_feed_forward_call(draw, shape, width=None):
    def op(x, gain, offset, pre_bias, first, bias, second):
        normed = fp8_layer_norm(x, gain, offset, EPS, pre_bias)
        hidden = fp8_linear_geglu(*normed, *quantize_rows(first), bias, x.dtype)
        return fp8_linear_into(*hidden, *quantize_rows(second), x.contiguous().clone())

    def formula(x, *rest):
        return x + _geglu(_normed_product(x, *rest[:-1])) @ rest[-1].T

    width = width or 4 * shape[-1]
    args = *normed_geglu_call(draw, shape, width).args, draw(shape[-1], width, std=width**-0.5)
    return Call(op, args, formula, "")


def fp8_attention_call(draw, queries, heads, head_size):
    def op(q, k, v, weight):
        v, scales = in_e4m3_range(v, queries)
        values = fp8_cross_attention(q, k, v, heads, head_size**-0.5)
        return fp8_linear(values, scales, *quantize_rows(weight), None, q.dtype)

    def formula(q, k, v, weight):
        return _attention(q, k, v, heads, head_size**-0.5) @ weight.T

    width = heads * head_size
    args = (
        draw(2, queries, width),
        draw(2, 77, width),
        draw(2, 77, width),
        draw(width, width, std=width**-0.5),
    )
    return Call(op, args, formula, "")


def fp8_portable_call(draw, shape, width):
    """The kernel for cards other than Hopper."""
    call = fp8_feed_forward_call(draw, shape, width)

    def op(*args):
        with mock.patch.object(matmul, "is_available", return_value=False):
            return call.op(*args)

    return call._replace(op=op, kernel="fp8_linear")


# On the interpreter's four multiprocessors, these take most tiles, and some take several in a row.
ODD_CASES = by_name(
    [
        (normed_linear_call, (2, 65, 72), {"width": 168}),
        (normed_linear_call, (590, 72), {"width": 24, "mean": 300.0}),
        (normed_linear_call, (5, 24), {"width": 8, "bare": True}),
        (normed_geglu_call, (2, 70, 72), {"width": 136, "keeps_x": True}),
        (normed_geglu_call, (3, 24), {"width": 8}),
        (fp8_projection_call, (2, 35, 144), {"width": 176}),
        (fp8_feed_forward_call, (70, 48), {"width": 144}),
        (fp8_portable_call, (70, 48), {"width": 144}),
        (fp8_attention_call, 21, {"heads": 2, "head_size": 40}),
    ]
)


def model_cases(side):
    table = [(fp8_portable_call, (2, side * side // 4, 640), {"width": 2560})]
    for width, heads, shrink in [(320, 8, 1), (640, 8, 2), (640, 10, 1), (1280, 20, 2), (1280, 8, 4)]:
        tokens = (side // shrink) ** 2
        shape = (2, tokens, width)
        if width <= 640:
            table += [(normed_linear_call, shape, {"width": outputs}) for outputs in (width, 3 * width)]
            table += [(normed_geglu_call, shape, {"keeps_x": keeps_x}) for keeps_x in (True, False)]
        table.append((fp8_feed_forward_call, shape, {}))
        table.append((fp8_projection_call, shape, {"width": 3 * width}))
        table.append((fp8_attention_call, tokens, {"heads": heads, "head_size": width // heads}))
    return by_name(table)
