"""Units in which no channel of self-attention's q, k or v can overflow e4m3, from the weights alone.

They are a packed projection of a LayerNorm's output. Before its gain and offset, that is a vector of
length sqrt(n) at most. So by Cauchy and Schwarz, a channel whose weights are w is within

    sqrt(n) * |w * gain| + |w . offset|

A usual value is sqrt(n) times smaller, which leaves it most of e4m3's range. Each channel has its own
unit. Those of q and k are widened until their product is the same throughout a head.
"""

from __future__ import annotations

import torch
from torch import Tensor

from compilefast.ops import dispatch, fp8
from compilefast.ops.fp8.attention import HEAD_SIZE
from compilefast.ops.operands import as_aligned
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl

BLOCK = 128
SMALLEST = 1e-12  # of the units, so that a channel of zeros has one too


@jit
def _qkv_units_kernel(
    weight: tl.tensor, weight_scales: tl.tensor, gain: tl.tensor, offset: tl.tensor,
    new_scales: tl.tensor, score_scales: tl.tensor, value_units: tl.tensor,
    depth_vectors: tl.int32, scale: tl.float32,
    HEAD: tl.constexpr, BLOCK: tl.constexpr, SMALLEST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head."""
    depth, width = depth_vectors * 8, tl.num_programs(0) * HEAD
    channel = tl.program_id(0) * HEAD + tl.arange(0, HEAD)
    await_inputs(PDL)
    units = ()  # type: tuple[tl.tensor, ...]
    for part in tl.static_range(3):
        rows = weight + (part * width + channel[:, None]).to(tl.int64) * depth
        squares = tl.zeros((HEAD, BLOCK), tl.float32)
        sums = tl.zeros((HEAD, BLOCK), tl.float32)
        for start in tl.range(0, depth, BLOCK, num_stages=4):
            column = start + tl.arange(0, BLOCK)[None, :]
            w = tl.load(rows + column, column < depth, 0.0).to(tl.float32)
            gained = w * tl.load(gain + column, column < depth, 0.0)
            squares += gained * gained
            sums += w * tl.load(offset + column, column < depth, 0.0)
        bound = tl.sqrt(depth * tl.sum(squares, 1)) + tl.abs(tl.sum(sums, 1))
        units += (tl.maximum(bound * (1 / 448), SMALLEST),)
    product = tl.max(units[0] * units[1], 0)
    slack = tl.sqrt(product / (units[0] * units[1]))
    units = (units[0] * slack, units[1] * slack, units[2])
    for part in tl.static_range(3):
        row = part * width + channel
        tl.store(new_scales + row, tl.load(weight_scales + row) / units[part])
    tl.store(score_scales + tl.program_id(0), product * scale)
    tl.store(value_units + channel, units[2])


def attention_units(
    weight: Tensor, weight_scales: Tensor, gain: Tensor, offset: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `weight_scales` for results in those units, each head's `scale` in them, and the units of v."""
    width, depth = len(weight) // 3, weight.shape[1]
    if not (fp8.runs_kernel(weight) and dispatch.runs_kernel(weight, (gain, (depth,)), (offset, (depth,)))):
        return attention_units_reference(weight, weight_scales, gain, offset, scale)
    new_scales, score_scales, value_units = map(
        weight_scales.new_empty, (3 * width, width // HEAD_SIZE, width)
    )
    dispatch.launch(
        _qkv_units_kernel, (len(score_scales),), weight.device,
        *map(as_aligned, (weight, weight_scales, gain, offset)), new_scales, score_scales, value_units,
        depth // 8, scale, HEAD=HEAD_SIZE, BLOCK=BLOCK, SMALLEST=SMALLEST, num_warps=16,
    )  # fmt: skip
    return new_scales, score_scales, value_units


def attention_units_reference(
    weight: Tensor, weight_scales: Tensor, gain: Tensor, offset: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    weight = weight.float()
    bounds = len(gain) ** 0.5 * (weight * gain.float()).norm(dim=1) + (weight * offset.float()).sum(1).abs()
    q, k, v = (bounds / fp8.E4M3_MAX).clamp_min(SMALLEST).view(3, -1, HEAD_SIZE)
    product = (q * k).amax(1)
    slack = (product[:, None] / (q * k)).sqrt()
    return (
        weight_scales / torch.cat([q * slack, k * slack, v]).flatten(),
        product * scale,
        v.flatten().clone(),
    )
