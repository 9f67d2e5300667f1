"""Calls of the ops of video VAEs."""

import torch

from compilefast.ops.conv.causal_conv import causal_conv
from compilefast.ops.conv.transpose import dense_frames, laid_out
from compilefast.ops.norm.channel_norm import channel_norm
from tests.ops.cases import Call, _sum, by_name


def _causal_conv(x, earlier, zeros, weight, bias, residual):
    _, taps, side, _, _ = weight.shape
    video, border = x if earlier is None else torch.cat([earlier, x], 1), side // 2
    videos, given, height, width, inputs = video.shape
    padded = x.new_zeros(videos, zeros + given, height + 2 * border, width + 2 * border, inputs)
    padded[:, zeros:, border : border + height, border : border + width] = video
    frames = zeros + given - taps + 1
    products = (
        padded[:, t : t + frames, i : i + height, j : j + width] @ weight[:, t, i, j].T
        for t in range(taps)
        for i in range(side)
        for j in range(side)
    )
    return _sum(sum(products), bias, residual)


def _channel_norm(x, weight, bias, scale, eps, has_silu):
    y = _sum(x / x.square().sum(-1, keepdim=True).sqrt().clamp(min=eps) * scale * weight, bias)
    return y * y.sigmoid() if has_silu else y


def causal_conv_call(draw, shape, outputs, cached=2, taps=3, side=3, bias=True, residual=False):
    """The cache and the weight have their channels first, as the model's have."""
    videos, _, height, width, inputs = shape
    earlier = draw(videos, inputs, cached, height, width).contiguous().movedim(1, -1) if cached else None
    weight = draw(outputs, inputs, taps, side, side, std=(inputs * taps * side**2) ** -0.5).movedim(1, -1)
    terms = draw(outputs) if bias else None, draw(*shape[:-1], outputs) if residual else None
    args = draw(*shape), earlier, taps - 1 - cached, weight, *terms
    return Call(causal_conv, args, _causal_conv, "causal_conv")


def channel_norm_call(draw, shape, bias=False, silu=True):
    x, channels = draw(*shape, std=30.0), shape[-1]
    x[0, 0] = 0  # pixels that have no length
    args = x, draw(channels), draw(channels) if bias else None, channels**0.5, 1e-12, silu
    return Call(channel_norm, args, _channel_norm, "channel_norm")


def transpose_call(draw, shape, to_last):
    """Of a video's last frames: into a cache behind another's, or out of one."""
    videos, frames, height, width, channels = shape
    if to_last:
        x = draw(videos, channels, frames + 1, height, width).contiguous()[:, :, 1:].movedim(1, -1)
        return Call(dense_frames, (x,), lambda x: x, "transpose")
    parts = [draw(*shape).contiguous()[:, -count:].movedim(-1, 1) for count in (1, 2)]
    strides = torch.empty(videos, channels, 3, height, width, device="meta").stride()
    return Call(
        lambda *parts: laid_out(strides, *parts), parts, lambda *parts: torch.cat(parts, 2), "transpose"
    )


ODD_CASES = by_name(
    [
        (causal_conv_call, (1, 1, 5, 19, 16), {"outputs": 3, "cached": 0}),
        (causal_conv_call, (1, 1, 17, 3, 64), {"outputs": 192, "taps": 1, "cached": 0, "residual": True}),
        (causal_conv_call, (2, 2, 3, 18, 72), {"outputs": 136, "side": 1, "bias": False}),
        (causal_conv_call, (2, 2, 4, 6, 24), {"outputs": 96, "cached": 1, "residual": True}),
        (channel_norm_call, (2, 3, 7, 96), {}),
        (channel_norm_call, (2, 9, 77), {"bias": True, "silu": False}),
        (transpose_call, (2, 2, 4, 18, 96), {"to_last": True}),
        (transpose_call, (2, 3, 12, 12, 72), {"to_last": False}),
    ]
)


def model_cases(side):
    """Wan's decoder, on maps of a few tiles."""
    space = (side, side // 8 * 8 + 8)
    layers = [(16, 384), (384, 384), (192, 192), (96, 96)]
    return by_name(
        [
            *((causal_conv_call, (1, 4, *space, i), {"outputs": o, "residual": i == o}) for i, o in layers),
            (causal_conv_call, (1, 2, *space, 96), {"outputs": 3, "cached": 1}),
            (causal_conv_call, (1, 1, *space, 96), {"outputs": 96, "cached": 0, "taps": 1}),
            (causal_conv_call, (1, 2, *space, 384), {"outputs": 768, "cached": 0, "side": 1}),
            *((channel_norm_call, (1, 4, *space, channels), {}) for channels in (96, 192, 384)),
            *((transpose_call, (1, 2, *space, 96), {"to_last": to_last}) for to_last in (True, False)),
        ]
    )
