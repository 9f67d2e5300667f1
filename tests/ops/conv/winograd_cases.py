"""Winograd's three transforms, each against its matrix."""

import math

import torch
import torch.nn.functional as F

from compilefast.ops.conv.winograd_conv import tile_count, winograd_input, winograd_weights
from compilefast.ops.conv.winograd_output import winograd_output
from tests.ops.cases import Call, by_name, conv_weight

TAPS = {4: [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], 3: [[1, 0, 0], [1, 1, 1], [0, 0, 1]]}
PIXELS = {
    4: [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
    3: [[1, -1, 0], [0, 1, 0], [0, 1, -1]],
}
PRODUCTS = {4: [[1, 1, 1, 0], [0, 1, -1, -1]], 3: [[1, 1, 0], [0, 1, -1]]}


def _weights(w, terms):
    mix = w.new_tensor(TAPS[terms])
    return torch.einsum("as,bt,osti->aboi", mix, mix, w).flatten(0, 1)


def _input(x, terms):
    mix, step = x.new_tensor(PIXELS[terms]), terms - 2
    patches = F.pad(x, (0, 0, 1, step, 1, step)).unfold(1, terms, step).unfold(2, terms, step)
    return torch.einsum("as,bt,nyxcst->abnyxc", mix, mix, patches).reshape(terms**2, -1, x.shape[-1]) / 4


def _output(m, images, height, width):
    terms = math.isqrt(len(m))
    mix, tiled = (
        m.new_tensor(PRODUCTS[terms]),
        m.reshape(terms, terms, images, -1, (width + 1) // 2, m.shape[-1]),
    )
    y = torch.einsum("as,bt,stnyxc->nyaxbc", mix, mix, tiled)
    return 4 * y.flatten(1, 2).flatten(2, 3)[:, :height, :width]


def winograd_weights_call(draw, channels, terms):
    w = conv_weight(draw, channels // 2, channels, is_as_stored=terms == 4)
    return Call(winograd_weights, (w, terms), _weights, "conv_weights")


def winograd_input_call(draw, shape, terms):
    return Call(winograd_input, (draw(*shape), terms), _input, "conv_input")


def winograd_output_call(draw, shape, terms):
    products = draw(terms**2, tile_count(*shape[:3]), shape[3])
    return Call(winograd_output, (products, *shape[:3]), _output, "conv_output")


def _cases(*shapes):
    table = [(build, shape) for build in (winograd_input_call, winograd_output_call) for shape in shapes]
    table.append((winograd_weights_call, shapes[0][3]))
    return by_name([(*case, {"terms": terms}) for case in table for terms in (3, 4)])


ODD_CASES = _cases((2, 5, 8, 72), (3, 6, 1, 7))


def model_cases(side):
    return _cases((2, side // 2, side // 2, 1280))
