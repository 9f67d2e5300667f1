"""Calls of the plain products, whatever their rule says of the size. A Hopper passes for an Ada card."""

from unittest import mock

from compilefast.ops import dispatch
from compilefast.ops.conv import plain_conv
from compilefast.ops.linear import plain_geglu
from tests.ops.cases import by_name, linear_geglu_call
from tests.ops.conv.cases import conv_call, fp8_conv_call


def _forced(call, module, kernel):
    def op(*args):
        always = mock.patch.object(module, "pays", lambda card, *_, **__: card.multiplies_by_warps)
        with always, dispatch.hopper_kernels(allowed=False):
            return call.op(*args)

    return call._replace(op=op, kernel=kernel)


def plain_conv_call(draw, shape, outputs, **options):
    return _forced(conv_call(draw, shape, outputs, **options), plain_conv, "plain_conv")


def plain_fp8_conv_call(draw, shape, outputs, **options):
    return _forced(fp8_conv_call(draw, shape, outputs, **options), plain_conv, "plain_conv")


def plain_geglu_call(draw, shape, **options):
    return _forced(linear_geglu_call(draw, shape, **options), plain_geglu, "plain_geglu")


ODD_CASES = by_name(
    [
        (plain_conv_call, (1, 27, 5, 8), {"outputs": 24, "add": "shared shift", "mean": 300.0}),
        (plain_conv_call, (1, 3, 2, 8), {"outputs": 128, "add": "residual", "zoom": 2}),
        (plain_conv_call, (2, 1, 3, 16), {"outputs": 72, "add": "shift"}),
        (plain_conv_call, (2, 5, 9, 40), {"outputs": 16, "add": (40, 24)}),
        (plain_conv_call, (1, 4, 1, 8), {"outputs": 8, "add": (16,)}),
        (plain_fp8_conv_call, (1, 5, 6, 80), {"outputs": 24, "add": (16, 8)}),
        (plain_geglu_call, (2, 75, 72), {"width": 136}),
        (plain_geglu_call, (1200, 8), {"width": 72, "bias": False}),
    ]
)


def model_cases(side):
    table = [(plain_geglu_call, (2, side * side // shrink**2, 320 * shrink), {}) for shrink in (1, 4)]
    table += [
        (plain_conv_call, (1, 2 * side, 2 * side, 128), {"outputs": 128, "add": "residual"}),
        (plain_conv_call, (1, side, side, 256), {"outputs": 256, "zoom": 2}),
        (plain_conv_call, (2, side, side, 128), {"outputs": 128, "add": (256, 128)}),
        (plain_fp8_conv_call, (2, side, side, 320), {"outputs": 320, "add": (640, 320)}),
        (plain_fp8_conv_call, (2, side // 2, side // 2, 640), {"outputs": 640, "add": "shift"}),
    ]
    return by_name(table)
