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
def _apart(vectors: tl.tensor) -> tuple[tl.tensor, ...]:
    """[BLOCK, 8] -> eight of [BLOCK]. No value leaves its thread."""
    evens, odds = tl.split(tl.reshape(vectors, (vectors.shape[0], 2, 2, 2)))
    ae, cg = tl.split(evens)
    bf, dh = tl.split(odds)
    a, e = tl.split(ae)
    b, f = tl.split(bf)
    c, g = tl.split(cg)
    d, h = tl.split(dh)
    return a, b, c, d, e, f, g, h


@jit
def _together(columns: tl.tuple) -> tl.tensor:
    a, b, c, d, e, f, g, h = columns
    evens, odds = tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h))
    return tl.reshape(tl.join(evens, odds), (a.shape[0], 8))


@jit
def _patches_kernel(
    x: tl.tensor, rows: tl.tensor, pixels: tl.int32, height: tl.int32, width: tl.int32,
    pixel_vectors: tl.int32, BLOCK: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread reads one vector of channels at each of the nine taps, and writes nine."""
    pixel, column = vector_block(tl.program_id(0), pixel_vectors, BLOCK)
    top, left, lane = pixel.to(tl.int32) // width % height, pixel.to(tl.int32) % width, tl.arange(0, VECTOR)
    own = pixel * pixel_vectors + column
    await_inputs(PDL)
    taps = ()  # type: tuple[tl.tensor, ...]
    for down in tl.static_range(-1, 2):
        on_row = (pixel < pixels) & (top + down >= 0) & (top + down < height)
        for right in tl.static_range(-1, 2):
            source = x + (own + (down * width + right) * pixel_vectors) * VECTOR + lane[None, :]
            taps += (_apart(tl.load(source, on_row & (left + right >= 0) & (left + right < width), 0.0)),)
    for index in tl.static_range(9):
        values = ()  # type: tuple[tl.tensor, ...]
        for place in tl.static_range(index * VECTOR, (index + 1) * VECTOR):
            values += (taps[place % 9][place // 9],)
        tl.store(rows + (own * 9 + index) * VECTOR + lane[None, :], _together(values), pixel < pixels)


def patches(x: Tensor) -> Tensor:
    """[N, H, W, I] -> [N, H, W, I * 9], with zeros beyond the map's edges."""
    images, height, width, channels = x.shape
    pixels = images * height * width
    if not dispatch.runs_kernel(x) or channels % VECTOR or pixels > 2**30:
        return patches_reference(x)
    rows = x.new_empty((images, height, width, 9 * channels))
    dispatch.launch(
        _patches_kernel, (cdiv(x.numel(), BLOCK_VECTORS * VECTOR),), x.device,
        x.contiguous(), rows, pixels, height, width, channels // VECTOR,
        BLOCK=BLOCK_VECTORS, VECTOR=VECTOR,
    )  # fmt: skip
    return rows


def patches_reference(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).flatten(3).contiguous()
