"""y = x / max(|x|, eps) * scale * weight[C] + bias[C], and optionally SiLU. |x| is over a pixel's channels.

Video VAEs have this RMSNorm. Their rows are short, so a program takes many.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import aligned_or, as_aligned, cdiv, next_power_of_2
from compilefast.ops.primitives import await_inputs, silu
from compilefast.ops.toolchain import jit, tl

BLOCK_VALUES = 4096  # of a program, and so the most channels


@jit
def _channel_norm_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, rows: tl.int64,
    scale: tl.float32, eps: tl.float32, has_bias: tl.int32, has_silu: tl.int32,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * ROWS
    # As large as the block, so that the parameters are loaded in its layout and not through shared memory.
    row, channel = tl.broadcast(tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :])
    cells, exists = row * CHANNELS + channel, channel < CHANNELS
    inside = (row < rows - first) & exists
    await_inputs(PDL)
    values = tl.load(x + first * CHANNELS + cells, inside, 0.0).to(tl.float32)
    factor = tl.load(weight + channel, exists, 0.0).to(tl.float32) * scale
    offset = tl.load(bias + channel, exists & (has_bias != 0), 0.0).to(tl.float32)
    length = tl.sqrt(tl.sum(values * values, 1))[:, None]
    result = values * (1.0 / tl.where(length < eps, eps, length)) * factor + offset
    if has_silu != 0:
        result = silu(result)
    tl.store(y + first * CHANNELS + cells, result, inside)


def channel_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, eps: float, has_silu: bool
) -> Tensor:
    channels = x.shape[-1]
    if not dispatch.runs_kernel(x, (weight, (channels,)), (bias, (channels,))) or channels > BLOCK_VALUES:
        return channel_norm_reference(x, weight, bias, scale, eps, has_silu)
    y, rows, columns = x.new_empty(x.shape), x.numel() // channels, next_power_of_2(channels)
    dispatch.launch(
        _channel_norm_kernel, (cdiv(rows, BLOCK_VALUES // columns),), x.device,
        as_aligned(x), *aligned_or(y, weight, bias), y, rows, float(scale), float(eps),
        int(bias is not None), int(has_silu),
        CHANNELS=channels, ROWS=BLOCK_VALUES // columns, COLUMNS=columns,
    )  # fmt: skip
    return y


def channel_norm_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, eps: float, has_silu: bool
) -> Tensor:
    y = F.normalize(x.to(torch.promote_types(x.dtype, torch.float32)), dim=-1, eps=eps).to(x.dtype)
    y = y * scale * weight
    y = y if bias is None else y + bias
    return (F.silu(y) if has_silu else y).contiguous()
