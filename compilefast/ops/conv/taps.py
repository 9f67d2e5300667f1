"""A convolution's weight [O, kh, kw, I], copied into that order from wherever it lies.

PyTorch stores the nine taps of a channel side by side, and its copy fetches each line of memory for one tap
at a time. Here a thread takes all nine.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import cdiv
from compilefast.ops.primitives import await_inputs, vector_block
from compilefast.ops.toolchain import jit, tl

BLOCK_FILTERS = 128


@jit
def load_taps(
    first: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, ...]:
    taps = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(9):
        taps += (tl.load(first + (tap // 3 * row_stride + tap % 3 * column_stride), inside),)
    return taps


@jit
def _conv_taps_kernel(
    w: tl.tensor, output_stride: tl.int64, row_stride: tl.int64, column_stride: tl.int64,
    input_stride: tl.int64, dense: tl.tensor, outputs: tl.int64, inputs: tl.int32,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    output, channel = vector_block(tl.program_id(0), inputs, BLOCK)
    inside = output < outputs
    await_inputs(PDL)
    taps = load_taps(w + output * output_stride + channel * input_stride, row_stride, column_stride, inside)
    for tap in tl.static_range(9):
        tl.store(dense + (output * 9 + tap) * inputs + channel, taps[tap], inside)


def dense_taps(w: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`out` has to be contiguous. Without it, a weight that is so already is not copied."""
    is_needless = out is None and w.is_contiguous() and not dispatch.is_diverted()
    if is_needless or not fits(w):
        return w.contiguous() if out is None else out.copy_(w)
    return launch_by_filters(_conv_taps_kernel, w, w.new_empty(w.shape) if out is None else out)


def fits(w: Tensor) -> bool:
    return w.shape[1:-1] == (3, 3) and dispatch.runs_kernel(w)


def launch_by_filters(kernel: Any, w: Tensor, target: Tensor, **constants: int) -> Tensor:
    outputs, inputs = w.shape[0], w.shape[3]
    dispatch.launch(
        kernel, (cdiv(outputs * inputs, BLOCK_FILTERS),), w.device,
        w, *w.stride(), target, outputs, inputs, BLOCK=BLOCK_FILTERS, **constants,
    )  # fmt: skip
    return target
