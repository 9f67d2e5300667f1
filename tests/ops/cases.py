"""Calls of each op, and their check against a formula in float64 that shares no code with the ops."""

import contextlib
import random
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from compilefast.ops import dispatch
from compilefast.ops.attention.cross_attention import MAX_KEYS, cross_attention, projected_cross_attention
from compilefast.ops.conv.taps import dense_taps
from compilefast.ops.conv.upsample_conv import interleave_phases, phase_weights
from compilefast.ops.linear.bias_residual import bias_residual
from compilefast.ops.linear.geglu import geglu
from compilefast.ops.linear.linear_geglu import linear_geglu
from compilefast.ops.norm.group_norm import group_norm, skip_group_norm
from compilefast.ops.norm.layer_norm import layer_norm, skip_layer_norm


class Call(NamedTuple):
    op: Callable
    args: tuple
    formula: Callable  # Of the same arguments, in float64.
    kernel: str  # Part of the name of the last kernel launched.

    def __call__(self):
        outputs = self.op(*self.args)
        return outputs if isinstance(outputs, tuple) else (outputs,)


class Draw:
    """Seeded random operands. With `sliced`, each is a column slice of a wider tensor, among NaNs."""

    def __init__(self, device, dtype, sliced=0):
        self.options = {"device": device, "dtype": dtype}
        self.generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
        self.sliced = sliced

    def __call__(self, *shape, mean=0.0, std=1.0):
        if self.generator is None:
            return torch.empty(shape, **self.options)
        tensor = torch.empty(shape, **self.options).normal_(mean, std, generator=self.generator)
        if not self.sliced:
            return tensor
        return F.pad(tensor, (self.sliced, self.sliced), value=torch.nan)[..., self.sliced : -self.sliced]


def _sum(*terms):
    return sum(term for term in terms if term is not None)


def _normalize(total, weight, bias, dims, eps, shape):
    grouped = total.reshape(shape)
    centred = grouped - grouped.mean(dims, keepdim=True)
    normal = (centred / (centred.square().mean(dims, keepdim=True) + eps).sqrt()).reshape(total.shape)
    return _sum(normal if weight is None else normal * weight, bias)


def _skip_group_norm(x, weight, bias, groups, eps, silu, pre_bias, residual, tail=None):
    total = _sum(x, pre_bias, residual)
    total = total if tail is None else torch.cat([total, tail], -1)
    y = _normalize(total, weight, bias, (1, 3), eps, (len(x), -1, groups, total.shape[-1] // groups))
    return y * y.sigmoid() if silu else y, total


def _group_norm(x, weight, bias, groups, eps, silu, pre_bias, shift):
    shift = None if shift is None else shift[(slice(None), *[None] * (x.ndim - 2))]
    return _skip_group_norm(x, weight, bias, groups, eps, silu, pre_bias, shift)[0]


def _skip_layer_norm(x, weight, bias, eps, pre_bias, residual=None):
    total = _sum(x, pre_bias, residual)
    return _normalize(total, weight, bias, -1, eps, total.shape), total


def _geglu(h):
    value, gate = h.chunk(2, -1)
    return value * gate * (1 + torch.erf(gate / 2**0.5)) / 2


def _attention(q, k, v, heads, scale):
    q, k, v = (tensor.unflatten(-1, (heads, -1)) for tensor in (q, k, v))
    odds = (torch.einsum("blhd,bshd->bhls", q, k) * scale).softmax(-1)
    return torch.einsum("bhls,bshd->blhd", odds, v).flatten(2)


def _phase_weights(w):
    fold = w.new_tensor([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])
    return torch.einsum("ays,bxt,osti->aboyxi", fold, fold, w).flatten(0, 2)


def _interleave(y, bias):
    images, height, width, channels = len(y), y.shape[1] - 1, y.shape[2] - 1, y.shape[3] // 4
    out = y.new_empty(images, 2 * height, 2 * width, channels)
    for phase, part in enumerate(y.chunk(4, -1)):
        top, left = divmod(phase, 2)
        out[:, top::2, left::2] = part[:, top : top + height, left : left + width]
    return _sum(out, bias)


def group_norm_call(draw, shape, groups=32, shift_rows=None, silu=True, bare=False, mean=0.0):
    channels = shape[-1]
    weight, bias, pre_bias = (None if bare else draw(channels) for _ in range(3))
    shift = None if bare else draw(shift_rows or shape[0], 3 * channels)[:, channels : 2 * channels]
    args = (draw(*shape, mean=mean), weight, bias, groups, 1e-5, silu, pre_bias, shift)
    return Call(group_norm, args, _group_norm, "group_norm")


def skip_group_norm_call(draw, shape, groups=32, tail=0, residual=True, mean=0.0):
    head, channels = shape[-1], shape[-1] + tail
    args = (draw(*shape, mean=mean), draw(channels), draw(channels), groups, 1e-6, True, draw(head))
    args += (draw(*shape) if residual else None, draw(*shape[:-1], tail, std=3) if tail else None)
    return Call(skip_group_norm, args, _skip_group_norm, "group_norm")


def layer_norm_call(draw, shape, bare=False, mean=0.0):
    weight, bias, pre_bias = (None if bare else draw(shape[-1]) for _ in range(3))
    args = (draw(*shape, mean=mean), weight, bias, 1e-5, pre_bias)
    return Call(layer_norm, args, lambda *args: _skip_layer_norm(*args)[0], "layer_norm")


def skip_layer_norm_call(draw, shape, mean=0.0):
    width = shape[-1]
    args = (draw(*shape, mean=mean), draw(width), draw(width), 1e-5, draw(width), draw(*shape))
    return Call(skip_layer_norm, args, _skip_layer_norm, "layer_norm")


def bias_residual_call(draw, shape, bias=True, residual=True):
    args = (draw(*shape), draw(shape[-1]) if bias else None, draw(*shape) if residual else None)
    return Call(bias_residual, args, _sum, "bias_residual")


def geglu_call(draw, shape, std=2.0):
    return Call(geglu, (draw(*shape[:-1], 2 * shape[-1], std=std),), _geglu, "_geglu")


def linear_geglu_call(draw, shape, width=None, bias=True, kernel="geglu"):
    depth = shape[-1]
    outputs = 2 * (width or 4 * depth)
    args = (draw(*shape), draw(outputs, depth, std=depth**-0.5), draw(outputs) if bias else None)
    return Call(linear_geglu, args, lambda x, w, b: _geglu(_sum(x @ w.T, b)), kernel)


def attention_call(draw, batch, queries, heads, head_size, keys=77, depth=None, std=1.0):
    width = heads * head_size
    rest = (*draw(batch, keys, 2 * width).chunk(2, -1), heads, head_size**-0.5)
    if depth is None:
        return Call(cross_attention, (draw(batch, queries, width, std=std), *rest), _attention, "attention")
    args = (draw(batch, queries, depth), draw(width, depth, std=depth**-0.5), *rest)
    return Call(projected_cross_attention, args, lambda x, w, *rest: _attention(x @ w.T, *rest), "attention")


def wide_projection_call(draw, batch, queries, heads, depth, keys=77):
    call = attention_call(draw, batch, queries, heads, 64, keys, depth)
    return call._replace(kernel="projected_cross_attention")


def conv_weight(draw, outputs, inputs, is_as_stored=True):
    """[O, 3, 3, I], perhaps as a view of the order in which PyTorch stores it."""
    return draw(outputs, inputs, 3, 3).permute(0, 2, 3, 1) if is_as_stored else draw(outputs, 3, 3, inputs)


def dense_taps_call(draw, outputs, inputs):
    return Call(dense_taps, (conv_weight(draw, outputs, inputs),), torch.clone, "conv_taps")


def phase_weights_call(draw, outputs, inputs, is_as_stored=False):
    w = conv_weight(draw, outputs, inputs, is_as_stored)
    return Call(phase_weights, (w,), _phase_weights, "phase_weights")


def interleave_call(draw, shape, bias=True):
    images, height, width, channels = shape
    args = (draw(images, height + 1, width + 1, 4 * channels), draw(channels) if bias else None)
    return Call(interleave_phases, args, _interleave, "interleave")


def _odd_cases():
    """Small enough for the interpreter."""
    table = [
        (group_norm_call, (2, 5, 7, 80), {"groups": 8}),
        (group_norm_call, (1, 33, 31, 40), {"groups": 4, "mean": 300.0}),
        (group_norm_call, (2, 19, 17, 120), {"groups": 4, "shift_rows": 1, "silu": False}),
        (group_norm_call, (1, 19, 19, 64), {"groups": 16, "bare": True, "mean": 1000.0}),
        (group_norm_call, (3, 50, 21), {"groups": 7}),
        (group_norm_call, (1, 9, 333), {"groups": 1}),
        (group_norm_call, (1, 40, 16), {"groups": 16}),
        (skip_group_norm_call, (2, 300, 40), {"groups": 1}),
        (skip_group_norm_call, (1, 23, 11, 80), {"groups": 4, "tail": 40}),
        (skip_group_norm_call, (2, 7, 9, 160), {"groups": 4, "tail": 80, "residual": False}),
        (skip_group_norm_call, (1, 1500, 40), {"groups": 2, "mean": 300.0}),
        (skip_group_norm_call, (2, 130, 13), {"groups": 3, "tail": 8}),
        *[(skip_layer_norm_call, (3, 3, width), {}) for width in (320, 640, 1280, 77, 1000, 5000)],
        *[(layer_norm_call, (5, width), {"mean": 300.0}) for width in (768, 1024, 1536)],
        (layer_norm_call, (2, 20, 24), {"bare": True}),
        (bias_residual_call, (2, 5, 7, 320), {}),
        (bias_residual_call, (1, 19, 23, 3), {"residual": False}),
        (bias_residual_call, (2, 19, 23, 4), {"bias": False}),
        (bias_residual_call, (37,), {"bias": False, "residual": False}),
        (geglu_call, (3, 7, 320), {}),
        (geglu_call, (9, 77), {"std": 20.0}),
        (linear_geglu_call, (2, 75, 72), {"width": 136}),
        (linear_geglu_call, (2200, 8), {"width": 72, "bias": False}),
        (linear_geglu_call, (260, 1032), {"width": 136}),
        (linear_geglu_call, (5, 30), {"width": 21}),
        (dense_taps_call, 5, {"inputs": 72}),
        (dense_taps_call, 41, {"inputs": 7}),
        (phase_weights_call, 5, {"inputs": 24}),
        (phase_weights_call, 3, {"inputs": 7, "is_as_stored": True}),
        (interleave_call, (2, 3, 5, 264), {}),
        (interleave_call, (1, 1, 2, 3), {"bias": False}),
    ]
    for head_size, keys in [(40, 77), (64, 64), (80, 65), (160, MAX_KEYS), (13, 3), (100, 16)]:
        table.append((attention_call, 2, {"queries": 70, "heads": 2, "head_size": head_size, "keys": keys}))
    table += [
        (attention_call, 1, {"queries": 5, "heads": 3, "head_size": 64, "std": 30.0}),
        (attention_call, 2, {"queries": 130, "heads": 2, "head_size": 40, "depth": 200}),
        (attention_call, 1, {"queries": 9, "heads": 2, "head_size": 160, "depth": 64}),
        (wide_projection_call, 1, {"queries": 5, "heads": 1, "depth": 384, "keys": 3}),
        (wide_projection_call, 2, {"queries": 260, "heads": 1, "depth": 392, "keys": MAX_KEYS}),
        (wide_projection_call, 1, {"queries": 70, "heads": 3, "depth": 392, "keys": 64}),
    ]
    return table


def _random_cases(count):
    pick = random.Random(0).randint
    for _ in range(count):
        groups, group_size = pick(1, 4), pick(2, 40)
        channels, positions = groups * group_size, (pick(1, 2), pick(2, 20), pick(2, 20))
        tail = pick(0, channels - 1)
        yield group_norm_call, (*positions, channels), {"groups": groups}
        yield skip_group_norm_call, (*positions, channels - tail), {"groups": groups, "tail": tail}
        yield skip_layer_norm_call, (pick(2, 9), pick(30, 900)), {}
        yield bias_residual_call, (*positions[:2], channels), {}
        yield linear_geglu_call, (pick(1, 200), 8 * pick(1, 20)), {"width": 8 * pick(1, 20)}
        yield attention_call, 2, {
            "queries": pick(1, 90), "heads": groups, "head_size": pick(2, 160), "keys": pick(2, MAX_KEYS)
        }  # fmt: skip
        yield interleave_call, (1, pick(1, 4), pick(1, 9), channels), {}


def by_name(table):
    """Name -> function from a `Draw` to a `Call`."""
    cases = {}
    for build, first, options in table:
        parts = [
            build.__name__.removesuffix("_call"),
            first,
            *(f"{key}={value}" for key, value in options.items()),
        ]
        name = "-".join(map(str, parts)).replace(" ", "")
        cases[name] = lambda draw, build=build, first=first, options=options: build(draw, first, **options)
    return cases


def model_cases(side):
    """Every width of the published UNets, VAE and CLIPs, on latents of `side` x `side`."""
    table = []
    for channels, shrink in [(320, 1), (640, 2), (1280, 4), (1280, 8), (384, 1), (768, 2), (1536, 4)]:
        shape = (2, side // shrink, side // shrink, channels)
        table += [(build, shape, {}) for build in (group_norm_call, skip_group_norm_call)]
        table += [(build, shape, {}) for build in (skip_layer_norm_call, linear_geglu_call)]
    for head, tail, shrink in [
        (640, 320, 1),
        (1280, 640, 2),
        (1280, 1280, 4),
        (1280, 1280, 8),
        (1536, 768, 4),
    ]:
        table.append((skip_group_norm_call, (2, side // shrink, side // shrink, head), {"tail": tail}))
    for channels, grow in [(512, 1), (256, 4), (128, 8)]:
        shape = (1, side * grow, side * grow, channels)
        table += [(build, shape, {}) for build in (group_norm_call, skip_group_norm_call)]
    for heads, size, shrink in [(8, 40, 1), (8, 80, 2), (8, 160, 4), (5, 64, 1), (10, 64, 2), (20, 64, 4)]:
        options = {"queries": (side // shrink) ** 2, "heads": heads, "head_size": size}
        table += [(attention_call, 2, options), (attention_call, 2, options | {"depth": heads * size})]
    table.append((wide_projection_call, 2, {"queries": (side // 2) ** 2, "heads": 20, "depth": 1280}))
    table += [(layer_norm_call, (2, 77, width), {}) for width in (768, 1024, 1280)]
    table += [(bias_residual_call, (2, side, side, channels), {}) for channels in (3, 4, 320)]
    table += [(geglu_call, (2, side, 1280), {}), (interleave_call, (2, side, side, 640), {})]
    table += [(build, 640, {"inputs": 640}) for build in (dense_taps_call, phase_weights_call)]
    return by_name(table)


ODD_CASES = by_name(_odd_cases())
RANDOM_CASES = by_name(_random_cases(3))


def relative_error(output, exact):
    return ((output.double() - exact).norm() / exact.norm()).item()


def exact_outputs(call):
    exact = call.formula(*(arg.double() if torch.is_tensor(arg) else arg for arg in call.args))
    return exact if isinstance(exact, tuple) else (exact,)


@contextlib.contextmanager
def watching_launches():
    """Yields the names of the kernels launched. New buffers hold NaN, so an unwritten element shows."""
    names = []
    launch, new_empty = dispatch.launch, torch.Tensor.new_empty

    def watch(kernel, *args, **options):
        names.append(kernel.fn.__name__)
        launch(kernel, *args, **options)

    def poisoned(*args, **options):
        return new_empty(*args, **options).fill_(torch.nan)

    with mock.patch.object(dispatch, "launch", watch), mock.patch.object(torch.Tensor, "new_empty", poisoned):
        yield names


def check_kernel(call):
    """The kernel runs, and errs at most twice as much as PyTorch does in the same dtype."""
    with watching_launches() as launched:
        outputs = call()
    assert launched and call.kernel in launched[-1], f"launched {launched}"
    with watching_launches() as launched, dispatch.references_only():
        references = call()
    assert not launched
    inputs = {arg.untyped_storage().data_ptr() for arg in call.args if torch.is_tensor(arg)}
    for output, reference, exact in zip(outputs, references, exact_outputs(call), strict=True):
        assert output.shape == exact.shape and output.dtype == call.args[0].dtype and output.is_contiguous()
        assert output.untyped_storage().data_ptr() not in inputs
        error, pytorch_error = relative_error(output, exact), relative_error(reference, exact)
        assert error <= 2 * pytorch_error, f"error {error:.3g}, against PyTorch's {pytorch_error:.3g}"
    return outputs
