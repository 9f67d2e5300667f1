"""`conv_gemm` on cards without Hopper's matrix instructions: when its own kernel runs, and how."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from compilefast.ops import dispatch, plain_gemm, trials
from compilefast.ops.conv.library_conv import Operands, by_libraries
from compilefast.ops.conv.plain_conv_kernel import plain_conv_kernel
from compilefast.ops.dispatch import Card, PlainKernel
from compilefast.ops.norm import moments
from compilefast.ops.norm.normalize import normalize_reference
from compilefast.ops.operands import aligned_or, as_aligned, cdiv, flags

PIXELS = 128
_LARGE_MAP = (1, 1024, 1024)


def tile_channels(outputs: int) -> int:
    return 64 if outputs % 128 else 128


def pays(
    card: Card, positions: Sequence[int], weight: Sequence[int], parts: Sequence[int], is_fp8: bool
) -> bool:
    """Whether to prefer it to cuDNN in 16 bits, given x's [N, H, W] and the widths of the shortcut's inputs.

    The libraries' result is written and read again before `measure`, and so is each part of the shortcut.
    Phases make one more such trip. The kernel cannot split a tile, so it must have enough to fill the card.
    """
    (images, height, width), (rows, taps, _, inputs) = positions, weight
    phases = (4 - taps) ** 2
    channels, runs = tile_channels(rows // phases), images * cdiv(height * width, PIXELS)
    tiles, outputs = runs * phases * cdiv(rows // phases, channels), images * height * width * rows
    window, shortcut = taps**2 * inputs, sum(parts)
    operations = 2 * tiles * PIXELS * channels * (window / (1 + is_fp8) + shortcut)
    saved_bytes = 4 * outputs * (1 + (phases > 1) + len(parts))
    # The narrow tile loads half as much again for each product, which only FP8's gain is sure to cover.
    is_suited = tiles >= card.multiprocessors and (is_fp8 or channels == 128)
    return is_suited and plain_gemm.pays(card, operations, 2 * outputs * (window + shortcut), saved_bytes)


def is_taken(given: Operands) -> bool:
    """No library takes operands in FP8. While precompiling: whether it is taken at some size."""
    x, bias = given.x, given.bias
    if given.scales is None:
        positions = _LARGE_MAP if dispatch.is_precompiling() else x.shape[:3]
        parts = [part.shape[-1] for part in (given.head, given.tail) if part is not None]
        if not pays(dispatch.card(x.device), positions, given.weight.shape, parts, is_fp8=False):
            return False
    kernel = PlainKernel.CONVOLUTION if given.scales is None else PlainKernel.FP8_CONVOLUTION
    return trials.admits(kernel, x.device, trial, bias.dtype, x.dtype, tile_channels(bias.numel()))


def launch(given: Operands) -> tuple[Tensor, Tensor]:
    x, weight, bias, shift, residual, head, tail, shortcut, scales = given
    images, height, width, inputs = x.shape
    outputs, zoom = bias.numel(), 4 - weight.shape[1]
    channels, chunks = tile_channels(outputs), cdiv(height * width, PIXELS) * zoom**2
    y = bias.new_empty((images, height * zoom, width * zoom, outputs))
    records = y.new_empty((images, outputs, chunks, 4), dtype=torch.float32)
    dispatch.launch(
        plain_conv_kernel, (images * chunks * cdiv(outputs, channels),), x.device,
        as_aligned(x), as_aligned(weight), None if scales is None else as_aligned(scales),
        *aligned_or(y, head, tail, shortcut, bias, residual), *moments.as_shift_rows(shift, y),
        y, records, images, height, width, zoom, inputs * x.element_size() // 16,
        *(0 if part is None else part.shape[-1] // 8 for part in (head, tail)), outputs // 8,
        *flags(shift is not None, residual is not None),
        PIXELS=PIXELS, CHANNELS=channels, STEP_BYTES=plain_gemm.STEP_BYTES,
        num_warps=4, num_stages=plain_gemm.STAGES,
    )  # fmt: skip
    return y, records


def trial(
    device: torch.device, dtype: torch.dtype, operand_dtype: torch.dtype, channels: int
) -> Iterator[trials.Outcome]:
    """All that can be added, then the four phases, on maps that end inside a tile."""
    positions, inputs, outputs = (2, 12, 13), 80, channels if channels == 128 else 72
    x, weight, folded, scales, *terms = trials.random_operands(
        (*positions, inputs), (outputs, 3, 3, inputs), (4 * outputs, 2, 2, inputs), (4 * outputs,),
        (outputs,), (2, outputs), (*positions, outputs), (*positions, 40), (*positions, 8), (outputs, 48),
    )  # fmt: skip
    x, terms = x.to(operand_dtype), [term.to(dtype) for term in terms]
    for taps, added in ((weight, terms), (folded, terms[:1])):
        taps, row_scales = (taps / 4).to(operand_dtype), scales[: len(taps)].sigmoid()
        given = Operands(x, taps, *added)._replace(scales=None if operand_dtype == dtype else row_scales)
        expected = by_libraries(Operands(*(None if each is None else each.double() for each in given)))
        found = launch(Operands(*(None if each is None else each.to(device) for each in given)))
        yield trials.Outcome(found[0], expected[0])
        yield trials.Outcome(_standardized(*found), _standardized(*expected))


def _standardized(y: Tensor, records: Tensor) -> Tensor:
    """Moments have no one right form, so they are compared through the norm that they give."""
    y, records = y.cpu().double(), records.cpu().double()
    ones = y.new_ones(y.shape[-1])
    return normalize_reference(y, records, None, None, ones, 0 * ones, len(ones), 0.0, False)
