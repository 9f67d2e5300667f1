"""Copies of videos [N, C, T, H, W] between channels first and channels last.

PyTorch's copy reads or writes such a pair one element at a time. This one moves tiles, in vectors both ways.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import as_aligned, cdiv
from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl

TILE = 64


@jit
def _transpose_kernel(
    source: tl.tensor, source_video: tl.int64, source_frame: tl.int64, source_row: tl.int64,
    target: tl.tensor, target_video: tl.int64, target_frame: tl.int64, target_row: tl.int64,
    frames: tl.int32, row_vectors: tl.int32, column_vectors: tl.int32,
    TILE: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each frame is a matrix. Sizes and strides count vectors."""
    rows, columns = row_vectors * VECTOR, column_vectors * VECTOR
    down, across = tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    # Neighbours in the grid share pixels, so that a pixel's channels pass through L2 together.
    top = tl.where(down < across, tile % down, tile // across)
    left = tl.where(down < across, tile // down, tile % across)
    row, column = top * TILE + tl.arange(0, TILE)[:, None], left * TILE + tl.arange(0, TILE)[None, :]
    video, frame, inside = matrix // frames, matrix % frames, (row < rows) & (column < columns)
    source += (video * source_video + frame * source_frame + row * source_row) * VECTOR + column
    target += (video * target_video + frame * target_frame + column * target_row) * VECTOR + row
    await_inputs(PDL)
    tl.store(target, tl.load(source, inside), inside)


def laid_out(strides: Sequence[int], *parts: Tensor) -> Tensor:
    """The frames of all `parts`, as a new video with these strides."""
    videos, channels, _, height, width = parts[0].shape
    frames = [part.shape[2] for part in parts]
    joined = parts[0].new_empty_strided((videos, channels, sum(frames), height, width), strides)
    for target, part in zip(joined.split(frames, 2), parts, strict=True):
        _copy(target, part)
    return joined


def dense_frames(x: Tensor) -> Tensor:
    """x [N, T, H, W, C], contiguous and aligned."""
    if x.stride(-1) == 1 or x.is_contiguous():
        return as_aligned(x)
    dense = x.new_empty(x.shape)
    _copy(dense.movedim(-1, 1), x.movedim(-1, 1))
    return dense


def _copy(target: Tensor, source: Tensor) -> None:
    videos, channels, frames, height, width = source.shape
    vector, pixels, to_last = 16 // source.element_size(), height * width, target.stride(1) == 1
    read, written = _matrix_strides(source, not to_last), _matrix_strides(target, to_last)
    if not (read and written and dispatch.runs_kernel(source)) or channels % vector or pixels % vector:
        target.copy_(source)
        return
    rows, columns = (channels, pixels) if to_last else (pixels, channels)
    dispatch.launch(
        _transpose_kernel, (videos * frames * cdiv(rows, TILE) * cdiv(columns, TILE),), source.device,
        source, *read, target, *written, frames, rows // vector, columns // vector, TILE=TILE, VECTOR=vector,
    )  # fmt: skip


def _matrix_strides(x: Tensor, is_last: bool) -> list[int] | None:
    """In vectors, of videos, frames and rows: if its frames are matrices with a row a pixel, or a channel."""
    video, channel, frame, line, pixel = x.stride()
    row, column = (pixel, channel) if is_last else (channel, pixel)
    vector, strides = 16 // x.element_size(), (video * (len(x) > 1), frame * (x.shape[2] > 1), row)
    if column != 1 or line != pixel * x.shape[4] or x.data_ptr() % 16 or any(s % vector for s in strides):
        return None
    return [stride // vector for stride in strides]
