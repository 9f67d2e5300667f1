"""One layer of each kind and width that a model has, on the meta device, from its configuration alone.

A sketch goes through the passes as the model will, and so tells its kernels seconds before the model has been
watched and recorded. It calls ATen directly, so that nobody's hook or patch can notice it. A sketch that is
wrong costs time, and changes no result.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compilefast.graph.nodes import aten
from compilefast.pipelines.components import is_diffusers_own

PROMPT_TOKENS = 77
_GUIDED = 2  # images in a denoiser's batch

Shape = tuple[int, ...]


class Attention(NamedTuple):
    heads: int
    head_size: int
    queries: int
    keys: int


class Turn(IntEnum):
    ENCODER = 0
    DENOISER = 1
    DECODER = 2


class Sketch(NamedTuple):
    turn: Turn
    draw: Callable[..., Any]  # of a `Layers`, `numbers`, and the inputs
    numbers: Any  # all else that it depends on
    inputs: list[Shape]  # any but the first is conditioning
    attentions: tuple[Attention, ...] = ()  # that the model itself leaves to the library


class _Level(NamedTuple):
    width: int
    side: int
    heads: int  # none where it has no attention


class Layers:
    """Each call has weights of its own, from `weight(*shape)`."""

    def __init__(self, weight: Callable[..., Tensor]) -> None:
        self._weight = weight

    def linear(self, x: Tensor, outputs: int, has_bias: bool = True) -> Tensor:
        bias = self._weight(outputs) if has_bias else None
        return aten.linear.default(x, self._weight(outputs, x.shape[-1]), bias)

    def conv(self, x: Tensor, outputs: int, taps: int = 3, stride: int = 1) -> Tensor:
        weight, bias = self._weight(outputs, x.shape[1], taps, taps), self._weight(outputs)
        return aten.conv2d.default(x, weight, bias, [stride] * 2, [taps // 2] * 2)

    def group_norm(self, x: Tensor, groups: int) -> Tensor:
        return aten.group_norm.default(x, groups, self._weight(x.shape[1]), self._weight(x.shape[1]))

    def layer_norm(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        return aten.layer_norm.default(x, [width], self._weight(width), self._weight(width))

    def resnet(self, x: Tensor, outputs: int, groups: int) -> Tensor:
        y = x
        for _ in range(2):
            y = self.conv(aten.silu.default(self.group_norm(y, groups)), outputs)
        return aten.add.Tensor(x if x.shape[1] == outputs else self.conv(x, outputs, taps=1), y)

    def upsample(self, x: Tensor) -> Tensor:
        return self.conv(aten.upsample_nearest2d.vec(x, None, [2.0, 2.0]), x.shape[1])

    def attention(self, x: Tensor, context: Tensor, heads: int, has_bias: bool = False) -> Tensor:
        width = x.shape[-1]
        q, k, v = (in_heads(self.linear(each, width, has_bias), heads) for each in (x, context, context))
        mixed = aten.transpose.int(aten.scaled_dot_product_attention.default(q, k, v), 1, 2)
        return self.linear(aten.reshape.default(mixed, x.shape), width)

    def transformer(self, x: Tensor, prompt: Tensor, heads: int, groups: int) -> Tensor:
        width = x.shape[1]
        y = self.linear(_as_tokens(self.group_norm(x, groups)), width)
        normed = self.layer_norm(y)
        y = aten.add.Tensor(self.attention(normed, normed, heads), y)
        y = aten.add.Tensor(self.attention(self.layer_norm(y), prompt, heads), y)
        value, gate = aten.chunk.default(self.linear(self.layer_norm(y), 8 * width), 2, -1)
        y = aten.add.Tensor(self.linear(aten.mul.Tensor(value, aten.gelu.default(gate)), width), y)
        return aten.add.Tensor(_as_map(self.linear(y, width), x), x)


def in_heads(x: Tensor, heads: int) -> Tensor:
    return aten.transpose.int(aten.view.default(x, [*x.shape[:2], heads, -1]), 1, 2)


def _as_tokens(x: Tensor) -> Tensor:
    return aten.reshape.default(aten.permute.default(x, [0, 2, 3, 1]), [len(x), -1, x.shape[1]])


def _as_map(tokens: Tensor, like: Tensor) -> Tensor:
    rows = aten.reshape.default(tokens, [len(like), *like.shape[2:], like.shape[1]])
    return aten.permute.default(rows, [0, 3, 1, 2])


def sketch_of(module: nn.Module) -> Sketch | None:
    config: Any = getattr(module, "config", None)
    if is_diffusers_own(module, "UNet2DConditionModel"):
        return _unet_sketch(config)
    if is_diffusers_own(module, "AutoencoderKL") and type(config.sample_size) is int:
        widths = tuple(config.block_out_channels)[::-1]
        side = max(1, config.sample_size >> (len(widths) - 1))
        return Sketch(
            Turn.DECODER,
            _decoder,
            (widths, config.norm_num_groups),
            [(1, config.latent_channels, side, side)],
        )
    if type(module).__module__.startswith("transformers.") and type(module).__name__.startswith(
        "CLIPTextModel"
    ):
        return Sketch(Turn.ENCODER, _text_encoder, (), [(1, PROMPT_TOKENS, config.hidden_size)])
    return None


def _unet_sketch(config: Any) -> Sketch | None:
    widths, side, context = config.block_out_channels, config.sample_size, config.cross_attention_dim
    if type(side) is not int or type(context) is not int or side % 2 ** (len(widths) - 1) or side < 1:
        return None
    heads = config.attention_head_dim  # which is what diffusers calls their number
    heads = [heads] * len(widths) if type(heads) is int else heads
    attends = ["CrossAttn" in kind for kind in config.down_block_types]
    attends[-1] |= "CrossAttn" in (config.mid_block_type or "")
    levels = tuple(_Level(width, side >> n, heads[n] * attends[n]) for n, width in enumerate(widths))
    inputs = [(_GUIDED, config.in_channels, side, side), (_GUIDED, PROMPT_TOKENS, context)]
    return Sketch(Turn.DENOISER, _unet, (levels, config.norm_num_groups), inputs, tuple(_attentions(levels)))


def _attentions(levels: tuple[_Level, ...]) -> Iterator[Attention]:
    for width, side, heads in levels:
        for keys in (side**2, PROMPT_TOKENS) if heads else ():
            yield Attention(heads, width // heads, side**2, keys)


def _unet(layers: Layers, numbers: Any, latent: Tensor, prompt: Tensor) -> Tensor:
    levels, groups = numbers
    x, skips = layers.conv(latent, levels[0].width), []
    for width, side, heads in levels:
        x = layers.resnet(x if x.shape[-1] == side else layers.conv(x, x.shape[1], stride=2), width, groups)
        skips.append(x := layers.transformer(x, prompt, heads, groups) if heads else x)
    for width, side, _ in reversed(levels):
        x = x if x.shape[-1] == side else layers.upsample(x)
        x = layers.resnet(aten.cat.default([x, skips.pop()], 1), width, groups)
    return layers.conv(aten.silu.default(layers.group_norm(x, groups)), latent.shape[1])


def _decoder(layers: Layers, numbers: Any, latent: Tensor) -> Tensor:
    widths, groups = numbers
    x = layers.conv(latent, widths[0])
    tokens = _as_tokens(layers.group_norm(x, groups))
    x = aten.add.Tensor(_as_map(layers.attention(tokens, tokens, heads=1, has_bias=True), x), x)
    for width in widths[1:]:
        x = layers.resnet(layers.upsample(x), width, groups)
    return layers.conv(aten.silu.default(layers.group_norm(x, groups)), 3)


def _text_encoder(layers: Layers, _: Any, x: Tensor) -> Tensor:
    return layers.layer_norm(aten.add.Tensor(x, layers.linear(layers.layer_norm(x), x.shape[-1])))


def empty(shape: Shape, dtype: torch.dtype) -> Tensor:
    return aten.empty.memory_format(shape, dtype=dtype, device=torch.device("meta"))
