"""Calls of the FP8 GEMMs, each with the ops that feed it."""

import torch

from compilefast.ops import dispatch
from compilefast.ops.attention.cross_attention import fp8_cross_attention
from compilefast.ops.fp8.attention import HEAD_SIZE, fp8_self_attention
from compilefast.ops.fp8.attention_units import attention_units
from compilefast.ops.fp8.fp8_linear import fp8_linear, fp8_linear_geglu, fp8_linear_into, fp8_linear_to_e4m3
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.fp8.quantize_activated import quantize_activated
from compilefast.ops.library import in_e4m3_range
from compilefast.ops.norm.layer_norm import fp8_layer_norm
from compilefast.ops.norm.modulated_norm import fp8_modulated_norm, fp8_residual_norm
from tests.ops.cases import Call, _attention, _geglu, _skip_layer_norm, _sum, by_name
from tests.ops.norm import cases as norm_cases

EPS = 1e-5


def _normed_layer(draw, shape, outputs):
    """x, the norm's gain, offset and pre-bias, and the layer's weight and bias."""
    depth = shape[-1]
    return (
        draw(*shape),
        draw(depth),
        draw(depth),
        draw(depth),
        draw(outputs, depth, std=depth**-0.5),
        draw(outputs),
    )


def _normed_product(x, gain, offset, pre_bias, weight, bias):
    return _sum(_skip_layer_norm(x, gain, offset, EPS, pre_bias)[0] @ weight.T, bias)


def fp8_projection_call(draw, shape, width):
    def op(x, gain, offset, pre_bias, weight, bias):
        return fp8_linear(
            *fp8_layer_norm(x, gain, offset, EPS, pre_bias), *quantize_rows(weight), bias, x.dtype
        )

    return Call(op, _normed_layer(draw, shape, width), _normed_product, "matmul")


def fp8_feed_forward_call(draw, shape, width=None):
    def op(x, gain, offset, pre_bias, first, bias, second):
        normed = fp8_layer_norm(x, gain, offset, EPS, pre_bias)
        hidden = fp8_linear_geglu(*normed, *quantize_rows(first), bias, x.dtype)
        return fp8_linear_into(*hidden, *quantize_rows(second), x.contiguous().clone())

    def formula(x, *rest):
        return x + _geglu(_normed_product(x, *rest[:-1])) @ rest[-1].T

    width = width or 4 * shape[-1]
    args = *_normed_layer(draw, shape, 2 * width), draw(shape[-1], width, std=width**-0.5)
    return Call(op, args, formula, "matmul")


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
    return Call(op, args, formula, "matmul")


def fp8_self_attention_call(draw, shape, heads=None, scale=0.125, is_guided=False):
    """From the norm to the last layer. With guidance, the batch's halves are equal."""

    def op(x, gain, offset, packed, last):
        weight, weight_scales = quantize_rows(packed)
        weight_scales, scales, units = attention_units(packed, weight_scales, gain, offset, scale)
        qkv = fp8_linear_to_e4m3(*fp8_layer_norm(x, gain, offset, EPS), weight, weight_scales)
        values = fp8_self_attention(*qkv.chunk(3, -1), scales, is_guided)
        ones = scales.new_ones(x.shape[:-1])
        return fp8_linear(values, ones, *quantize_rows(last, units), None, x.dtype)

    def formula(x, gain, offset, packed, last):
        qkv = _normed_product(x, gain, offset, None, packed, None)
        return _attention(*qkv.chunk(3, -1), width // HEAD_SIZE, scale) @ last.T

    depth = shape[-1]
    width = heads * HEAD_SIZE if heads else depth
    x = draw(shape[0] // 2, *shape[1:]).repeat(2, 1, 1) if is_guided else draw(*shape)
    weights = draw(3 * width, depth, std=depth**-0.5), draw(depth, width, std=width**-0.5)
    return Call(op, (x, draw(depth), draw(depth, std=0.1), *weights), formula, "matmul")


def fp8_portable_call(draw, shape, width):
    """The kernel for cards other than Hopper."""
    call = fp8_feed_forward_call(draw, shape, width)

    def op(*args):
        with dispatch.hopper_kernels(allowed=False):
            return call.op(*args)

    return call._replace(op=op, kernel="fp8_linear")


def _restored(values, scales, dtype):
    return (values.float() * scales[..., None]).to(dtype)


def fp8_residual_norm_call(draw, shape, **options):
    def op(x, *rest):
        values, scales, total = fp8_residual_norm(x, *rest)
        return _restored(values, scales, x.dtype), total

    return norm_cases.residual_norm_call(draw, shape, **options)._replace(op=op)


def fp8_modulated_norm_call(draw, shape, **options):
    def op(x, *rest):
        return _restored(*fp8_modulated_norm(x, *rest), x.dtype)

    return norm_cases.modulated_norm_call(draw, shape, **options)._replace(op=op)


ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
}


def fp8_activated_call(draw, shape, activation=None, factor=False, head=0):
    """x and the factor are parts of one product, and the head is part of a joint sequence."""

    def op(x, *rest):
        return _restored(*quantize_activated(x, *rest), x.dtype)

    def formula(x, activation, factor, head):
        y = ACTIVATIONS[activation](x) * (1 if factor is None else factor)
        return y if head is None else torch.cat([head, y], -1)

    images, tokens, width = shape
    x, other = draw(images, tokens, 2 * width, std=2.0).chunk(2, -1)
    x[:, 0, -3] = 2000
    args = x, activation, other if factor else None, draw(images, tokens + 1, head)[:, 1:] if head else None
    return Call(op, args, formula, "quantize_activated")


# On the interpreter's four multiprocessors, these take every tile, and some take several in a row.
ODD_CASES = by_name(
    [
        (fp8_projection_call, (2, 70, 144), {"width": 176}),
        (fp8_feed_forward_call, (70, 48), {"width": 144}),
        (fp8_portable_call, (70, 48), {"width": 144}),
        (fp8_attention_call, 21, {"heads": 2, "head_size": 40}),
        (fp8_self_attention_call, (1, 140, 48), {"heads": 1}),
        (fp8_residual_norm_call, (2, 5, 144), {"form": "all"}),
        (fp8_modulated_norm_call, (2, 3, 3072), {"form": "flux", "outliers": True}),
        (fp8_activated_call, (2, 4, 1104), {"activation": "gelu_tanh", "head": 528}),
        (fp8_activated_call, (2, 4, 80), {"activation": "silu", "factor": True}),
        (fp8_activated_call, (1, 4, 48), {"activation": "gelu", "factor": True, "head": 16}),
        (fp8_activated_call, (3, 4, 3072), {}),
    ]
)


def model_cases(side):
    table = [(fp8_portable_call, (2, side * side // 4, 640), {"width": 2560})]
    for width, heads, shrink in [(320, 8, 1), (640, 8, 2), (640, 10, 1), (1280, 20, 2), (1280, 8, 4)]:
        tokens = (side // shrink) ** 2
        shape = (2, tokens, width)
        table.append((fp8_feed_forward_call, shape, {}))
        table.append((fp8_projection_call, shape, {"width": 3 * width}))
        table.append((fp8_attention_call, tokens, {"heads": heads, "head_size": width // heads}))
    table += [
        (fp8_self_attention_call, (2, (side // 2) ** 2, 640), {"is_guided": True}),
        (fp8_self_attention_call, (3, (side // 4) ** 2, 1280), {"scale": 0.5}),
        (fp8_self_attention_call, (2, 77, 320), {}),
    ]
    tokens = (side // 2) ** 2
    for form, width in [("flux", 3072), ("pixart", 1152), ("wan", 1536), ("z-image", 3840)]:
        options = {"form": form, "outliers": True}
        table += [
            (build, (1, tokens, width), options)
            for build in (fp8_residual_norm_call, fp8_modulated_norm_call)
        ]
    table += [
        (fp8_activated_call, (1, tokens, 12288), {"activation": "gelu_tanh", "head": 3072}),
        (fp8_activated_call, (1, tokens, 8960), {"activation": "gelu_tanh"}),
        (fp8_activated_call, (1, tokens, 10240), {"activation": "silu", "factor": True}),
        (fp8_activated_call, (2, tokens, 1536), {}),
    ]
    return by_name(table)
