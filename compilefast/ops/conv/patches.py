"""Each pixel's 3x3 neighbourhood as one row, in the order in which PyTorch stores a convolution's weight.

    conv(x, weight[O, I, 3, 3]) = linear(patches(x), weight.flatten(1))

On a small map that is less to copy than the weight, which every other way wants with its channels last.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import cdiv
from compilefast.ops.primitives import await_inputs, vector_block
from compilefast.ops.toolchain import jit, tl

BLOCK_VECTORS = 128
VECTOR = 8


@jit
def _patches_kernel(
    x: tl.tensor, rows: tl.tensor, pixels: tl.int32, height: tl.int32, width: tl.int32,
    pixel_vectors: tl.int32, BLOCK: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pixel, column = vector_block(tl.program_id(0), 9 * pixel_vectors, BLOCK)
    place = column * VECTOR + tl.arange(0, VECTOR)[None, :]
    down, right = place // 3 % 3 - 1, place % 3 - 1
    top, left = pixel.to(tl.int32) // width % height + down, pixel.to(tl.int32) % width + right
    inside = (pixel < pixels) & (top >= 0) & (top < height) & (left >= 0) & (left < width)
    sources = x + (pixel + down * width + right) * pixel_vectors * VECTOR + place // 9
    await_inputs(PDL)
    values = tl.load(sources, inside, 0.0)
    tl.store(rows + pixel * 9 * pixel_vectors * VECTOR + place, values, pixel < pixels)


def patches(x: Tensor) -> Tensor:
    """[N, H, W, I] -> [N, H, W, I * 9], with zeros beyond the map's edges."""
    images, height, width, channels = x.shape
    pixels = images * height * width
    if not dispatch.runs_kernel(x) or channels % VECTOR or pixels > 2**30:
        return patches_reference(x)
    rows = x.new_empty((images, height, width, 9 * channels))
    dispatch.launch(
        _patches_kernel, (cdiv(rows.numel(), BLOCK_VECTORS * VECTOR),), x.device,
        x.contiguous(), rows, pixels, height, width, channels // VECTOR,
        BLOCK=BLOCK_VECTORS, VECTOR=VECTOR,
    )  # fmt: skip
    return rows


def patches_reference(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).flatten(3).contiguous()
