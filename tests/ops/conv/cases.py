"""Calls of the convolution and of the GroupNorm that reads moments.

Moments have no one right form, so each is checked through the norm that it gives.
"""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

from compilefast.ops import dispatch
from compilefast.ops.conv import conv_plan
from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.conv.patches import patches
from compilefast.ops.conv.winograd_conv import tile_count
from compilefast.ops.conv.winograd_output import measured_winograd_output
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.norm.moments import measure
from compilefast.ops.norm.normalize import e4m3_unit, normalize
from tests.ops.cases import Call, _interleave, _skip_group_norm, _sum, by_name
from tests.ops.conv import winograd_cases

GROUPS = 8


def _planned(tile, split):
    """Makes the op take this tile, with two thirds of the tiles split."""

    def choose(problem, multiprocessors, or_cudnn):
        tiles = conv_plan.tile_count(problem, conv_plan.TILES[tile])
        whole = tiles // 3 if split > 1 else tiles
        return conv_plan.Plan(conv_plan.TILES[tile], whole, tiles - whole, split)

    return contextlib.nullcontext() if tile is None else mock.patch.object(conv_plan, "choose_plan", choose)


def _exact_conv(x, weight, bias, shift, residual, head, tail, shortcut):
    windows = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, weight.shape[1], 1).unfold(2, weight.shape[2], 1)
    y = torch.einsum("nhwist,osti->nhwo", windows, weight)
    y = _interleave(y, None) if weight.shape[1] == 2 else y
    if head is not None:
        y = y + (head if tail is None else torch.cat([head, tail], -1)) @ shortcut.T
    return _sum(y, bias, None if shift is None else shift[:, None, None], residual)


def _exact_norm(x, weight, bias, groups=GROUPS, silu=True):
    return _skip_group_norm(x, weight, bias, groups, 1e-5, silu, None, None)[0]


def _conv_operands(draw, shape, outputs, add, zoom=1, mean=0.0):
    """`add` is "shift", "shared shift", "residual", or the widths of the shortcut's inputs."""
    images, height, width, inputs = shape
    taps, widths = 4 - zoom, add if isinstance(add, tuple) else ()
    shift_rows = {"shift": images, "shared shift": 1}.get(add)
    return (
        draw(outputs * zoom**2, taps, taps, inputs, std=(taps**2 * inputs) ** -0.5),
        draw(outputs, mean=mean),
        shift_rows and draw(shift_rows, 3 * outputs)[:, outputs : 2 * outputs],
        draw(images, height * zoom, width * zoom, outputs) if add == "residual" else None,
        *[draw(images, height, width, part) for part in widths],
        *[None] * (2 - len(widths)),
        draw(outputs, sum(widths), std=sum(widths) ** -0.5) if widths else None,
    )


def conv_call(draw, shape, outputs, add=None, zoom=1, tile=None, split=1, mean=0.0):
    """With no `tile`, the op chooses."""

    def conv_and_norm(x, gain, intercept, *operands):
        with _planned(tile, split):
            y, moments = conv_gemm(x, *operands)
        with dispatch.references_only():
            return y, normalize(y, moments, None, None, gain, intercept, GROUPS, 1e-5, True)

    def formula(x, gain, intercept, *operands):
        y = _exact_conv(x, *operands)
        return y, _exact_norm(y, gain, intercept)

    args = (
        draw(*shape),
        draw(outputs),
        draw(outputs),
        *_conv_operands(draw, shape, outputs, add, zoom, mean),
    )
    return Call(
        conv_and_norm, args, formula, "" if tile is None else "conv_sum" if split > 1 else "conv_kernel"
    )


def stored_conv_call(draw, shape, outputs, add=None):
    """With the weight as PyTorch stores it."""
    call = conv_call(draw, shape, outputs, add)
    weight = call.args[3].permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
    return call._replace(args=(*call.args[:3], weight, *call.args[4:]))


def patches_call(draw, shape):
    def formula(x):
        columns = F.unfold(x.permute(0, 3, 1, 2), 3, padding=1)
        return columns.transpose(1, 2).reshape(*shape[:3], -1)

    return Call(patches, (draw(*shape),), formula, "patches")


def fp8_conv_call(draw, shape, outputs, add=None, tile=None, split=1):
    def norm_and_conv(x, gain, intercept, weight, *operands):
        unit = e4m3_unit(gain, intercept, x[0].numel() // GROUPS)
        normed = normalize(*measure(x), None, None, gain, intercept, GROUPS, 1e-5, True, unit)
        values, scales = quantize_rows(weight.flatten(1))
        with _planned(tile, split):
            return conv_gemm(normed, values.view(weight.shape), *operands, scales * unit)[0]

    def formula(x, gain, intercept, *operands):
        return _exact_conv(_exact_norm(x, gain, intercept), *operands)

    args = (draw(*shape), draw(shape[-1]), draw(shape[-1]), *_conv_operands(draw, shape, outputs, add))
    return Call(norm_and_conv, args, formula, "conv")


def moments_norm_call(draw, shape, groups=32, tail=0, adds=True, silu=True, mean=0.0):
    def measure_and_norm(x, gain, intercept, bias, shift, residual, tail):
        total, moments = measure(x, bias, shift, residual)
        rest = (None, None) if tail is None else measure(tail)
        y = normalize(total, moments, *rest, gain, intercept, groups, 1e-5, silu)
        return (y, total) if adds else y

    def formula(x, gain, intercept, bias, shift, residual, tail):
        total = _sum(x, bias, None if shift is None else shift[:, None, None], residual)
        y = _exact_norm(
            total if tail is None else torch.cat([total, tail], -1), gain, intercept, groups, silu
        )
        return (y, total) if adds else y

    head = shape[-1]
    terms = (draw(head), draw(shape[0], head), draw(*shape)) if adds else (None, None, None)
    args = (draw(*shape, mean=mean), draw(head + tail), draw(head + tail), *terms)
    return Call(
        measure_and_norm, (*args, draw(*shape[:-1], tail, std=3) if tail else None), formula, "norm_apply"
    )


def winograd_moments_call(draw, shape, terms=4, mean=0.0):
    def output_and_norm(products, gain, intercept, *operands):
        y, moments = measured_winograd_output(products, *shape[:3], *operands)
        with dispatch.references_only():
            return y, normalize(y, moments, None, None, gain, intercept, GROUPS, 1e-5, True)

    def formula(products, gain, intercept, bias, shift, residual):
        y = winograd_cases._output(products, *shape[:3]) + bias + shift[:, None, None] + residual
        return y, _exact_norm(y, gain, intercept)

    width = shape[3]
    args = (draw(terms**2, tile_count(*shape[:3]), width), draw(width), draw(width), draw(width, mean=mean))
    return Call(output_and_norm, (*args, draw(shape[0], width), draw(*shape)), formula, "conv_output")


ODD_CASES = by_name(
    [
        (conv_call, (1, 17, 5, 8), {"outputs": 24, "add": "shared shift", "tile": 0, "mean": 300.0}),
        (conv_call, (1, 3, 2, 8), {"outputs": 128, "add": "residual", "zoom": 2, "tile": 1, "split": 2}),
        (conv_call, (1, 2, 3, 8), {"outputs": 128, "zoom": 2, "tile": 1}),
        (conv_call, (1, 3, 18, 8), {"outputs": 8, "add": (16,), "tile": 0, "split": 2}),
        (conv_call, (3, 3, 3, 16), {"outputs": 136, "add": "shift", "tile": 1, "split": 9}),
        (conv_call, (2, 5, 9, 72), {"outputs": 16, "add": (72, 24), "tile": 1}),
        (conv_call, (2, 3, 9, 8), {"outputs": 320, "add": "residual", "tile": 2}),
        (conv_call, (1, 2, 3, 8), {"outputs": 320, "add": (8, 8), "tile": 2, "split": 2}),
        (conv_call, (3, 9, 7, 24), {"outputs": 40, "add": "residual", "tile": 1, "split": 2}),
        (stored_conv_call, (2, 3, 4, 16), {"outputs": 24, "add": "shift"}),
        (patches_call, (3, 5, 2, 24), {}),
        (patches_call, (1, 1, 1, 8), {}),
        (fp8_conv_call, (2, 5, 6, 144), {"outputs": 24, "add": (16, 8), "tile": 1, "split": 2}),
        (winograd_moments_call, (2, 9, 11, 72), {"mean": 300.0}),
        (moments_norm_call, (1, 23, 17, 40), {"groups": 1, "adds": False, "silu": False, "mean": 1000.0}),
        (moments_norm_call, (1, 33, 31, 136), {"groups": 1, "mean": 300.0}),
        (moments_norm_call, (2, 13, 11, 80), {"groups": 4, "tail": 40}),
        (moments_norm_call, (2, 13, 11, 80), {"groups": 2, "tail": 40}),  # by groups, one of both maps
    ]
)


def model_cases(side):
    table = []
    for shrink, inputs, outputs, add, tile, split in [
        (1, 320, 320, "residual", 2, 2),
        (1, 320, 320, (640, 320), 2, 1),
        (4, 1280, 1280, (1280, 640), 0, 6),
        (8, 2560, 1280, "shift", 1, 6),
    ]:
        shape = (2, side // shrink, side // shrink, inputs)
        options = {"outputs": outputs, "add": add, "tile": tile, "split": split}
        table += [(conv_call, shape, options), (fp8_conv_call, shape, options)]
    table += [
        (conv_call, (1, side, side, 256), {"outputs": 256, "zoom": 2, "tile": 0}),
        (conv_call, (1, 2 * side, 2 * side, 128), {"outputs": 128, "add": "residual", "tile": 0}),
        (stored_conv_call, (2, side // 8, side // 8, 1280), {"outputs": 1280, "add": "residual"}),
        (patches_call, (2, side // 8, side // 8, 2560), {}),
        (winograd_moments_call, (2, side // 2, side // 2, 640), {}),
        (moments_norm_call, (2, side, side, 640), {"tail": 320}),
        (moments_norm_call, (2, side // 4, side // 4, 1280), {"tail": 640}),
        (moments_norm_call, (1, 8 * side, 8 * side, 128), {"adds": False}),
    ]
    return by_name(table)
