"""A convolution with all that is added to it, and the moments of the sum.

    y = conv(x, weight) + bias[O] + shift[N or 1, O] + residual + linear(cat(head, tail), shortcut)

Channels are last, and the padding is 1. The weight is [O, 3, 3, I], or it is [4 * O, 2, 2, I] from
`phase_weights`, and then y is twice as high and wide as x. With `scales`, one for each of the weight's rows,
x and the weight are e4m3.

On Hopper this is an implicit GEMM with the rest in its epilogue, but for the shapes where cuDNN is faster.
Other cards have a plain form of it, in `plain_conv.py`, and leave more shapes to cuDNN.
A weight that lies as PyTorch stores it, and is larger than the map's patches, is read in place by cuBLAS.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from compilefast.ops import dispatch, fp8
from compilefast.ops.conv import conv_plan, plain_conv
from compilefast.ops.conv.conv_kernel import conv_kernel, conv_sum_kernel
from compilefast.ops.conv.conv_plan import STEP_BYTES, Plan, Problem, Tile
from compilefast.ops.conv.library_conv import Operands, by_libraries, takes_patches
from compilefast.ops.conv.patches import patches
from compilefast.ops.conv.taps import dense_taps
from compilefast.ops.conv.upsample_conv import interleave_phases
from compilefast.ops.norm import moments
from compilefast.ops.operands import aligned_or, as_aligned, cdiv, flags
from compilefast.ops.toolchain import TensorDescriptor

MAX_INPUTS = 2**15  # The kernel divides by multiplying, which is exact up to here.


def conv_gemm(*operands: Tensor | None) -> tuple[Tensor, Tensor]:
    """Takes the fields of `Operands`. Returns (y, moments)."""
    given = Operands(*operands)
    if takes_patches(given.x, given.weight) or not _fits(given):
        return by_libraries(given)
    given = given._replace(weight=dense_taps(given.weight))
    if dispatch.is_precompiling():
        _ask_for_library_helpers(given)
    card = dispatch.card(given.x.device)
    if not card.has_warpgroup_mma:
        return plain_conv.launch(given) if plain_conv.is_taken(given) else by_libraries(given)
    problem = _problem(given)
    if dispatch.is_precompiling():  # Another size may take any of these.
        for tile in conv_plan.tiles_for(problem.outputs):
            outputs = _launch(given, problem, Plan(tile, 0, 1, 1))
        return outputs
    plan = conv_plan.choose_plan(problem, card.multiprocessors, or_cudnn=given.scales is None)
    return _launch(given, problem, plan) if plan else by_libraries(given)


def _ask_for_library_helpers(given: Operands) -> None:
    """Another size may go to the libraries."""
    pixel = given.bias.new_empty((1, 1, 1, 8))
    if given.weight.shape[1] == 2:
        interleave_phases(pixel.new_empty((1, 2, 2, 32)))
    patches(pixel)
    moments.measure(pixel)


def _fits(given: Operands) -> bool:
    x, weight, bias, shift, residual, head, tail, shortcut, scales = given
    images, height, width, inputs = x.shape
    outputs, zoom = bias.numel(), 4 - weight.shape[1]
    positions = (images, height * zoom, width * zoom)
    widths = [part.shape[-1] for part in (head, tail) if part is not None]
    return (
        dispatch.runs_kernel(
            bias, moments.shift_operand(shift, images, outputs), (residual, (*positions, outputs)),
            (shortcut, (outputs, sum(widths))),
            *((part, (*x.shape[:3], part.shape[-1])) for part in (head, tail) if part is not None),
        )
        and bias.element_size() == 2
        and x.dtype == weight.dtype == (bias.dtype if scales is None else fp8.E4M3)
        and (zoom == 1 or (zoom == 2 and not widths and outputs % 128 == 0))
        and weight.shape == (outputs * zoom**2, 4 - zoom, 4 - zoom, inputs)
        and inputs * x.element_size() % 16 == 0  # Rows are read in whole 16-byte units.
        and all(channels > 0 and channels % 8 == 0 for channels in (outputs, *widths))
        and x.numel() > 0
        and inputs <= MAX_INPUTS
        and height * width * zoom**2 * outputs <= moments.MAX_IMAGE_ELEMENTS
    )  # fmt: skip


def _problem(given: Operands) -> Problem:
    images, height, width, _ = given.x.shape
    taps = given.weight.shape[1]
    steps = taps**2 * _steps(given.x) + _steps(given.head) + _steps(given.tail)
    return Problem(images, height, width, given.bias.numel(), (4 - taps) ** 2, steps, given.head is not None)


def _steps(source: Tensor | None) -> int:
    return 0 if source is None else cdiv(source.shape[-1] * source.element_size(), STEP_BYTES)


def _launch(given: Operands, problem: Problem, plan: Plan) -> tuple[Tensor, Tensor]:
    x, weight, bias, shift, residual, head, _, _, scales = given
    tile, zoom = plan.tile, 4 - weight.shape[1]
    images, height, width, outputs, phases, steps, _ = problem
    y = bias.new_empty((images, height * zoom, width * zoom, outputs))
    chunks = cdiv(height, tile.side) * cdiv(width, tile.side) * phases
    records = y.new_empty((images, outputs, chunks, 4), dtype=torch.float32)
    slots = plan.split_tiles * plan.split
    parts = records.new_empty((slots, tile.channels, tile.pixels)) if slots else records
    common = (
        parts, plan.whole_tiles, plan.split, as_aligned(bias), *moments.as_shift_rows(shift, y),
        *flags(shift is not None, residual is not None), records, images, height, width, outputs // 8, zoom,
    )  # fmt: skip
    (addend,) = aligned_or(y, residual)
    dispatch.launch(
        conv_kernel, (plan.whole_tiles + slots,), x.device, *_descriptors(given, tile, addend, y),
        None if scales is None else as_aligned(scales),
        x.shape[-1], cdiv(2**22, _steps(x)), 0 if head is None else head.shape[-1], steps, *common,
        IMAGES=tile.images, SIDE=tile.side, MAIN=tile.main, REST=tile.rest,
        num_warps=8, num_stages=tile.stages,
    )  # fmt: skip
    if slots:
        dispatch.launch(
            conv_sum_kernel, (tile.channels // 16, plan.split_tiles), x.device, addend, y, *common,
            IMAGES=tile.images, SIDE=tile.side, UNROLL=1024 // tile.pixels, num_warps=8,
        )  # fmt: skip
    return y, records


def _descriptors(given: Operands, tile: Tile, residual: Tensor, y: Tensor) -> list[Any]:
    """In the kernel's order. Each costs host time, so another of its type stands in for an absent one."""
    squares = (tile.images, tile.side, tile.side)
    head, shortcut = given.head, given.shortcut
    if head is None and given.scales is not None:  # Those of x and the weight are of another type.
        head, shortcut = y, y[0, 0]
    boxes = _blocks(given.x, *squares)
    heads = boxes if head is None else _blocks(head, *squares)
    descriptors = [boxes, heads, heads if given.tail is None else _blocks(given.tail, *squares)]

    images, height, width, _ = given.x.shape
    zoom, weight = y.shape[1] // height, given.weight.flatten(1)
    by_phase = (images, height, zoom, width, zoom * y.shape[3])
    for channels in (tile.main, tile.rest) if tile.rest else (tile.main,):
        box = (tile.images, tile.side, 1, tile.side, channels)
        rows, target = _blocks(weight, channels), _descriptor(y, by_phase, box)
        descriptors += [rows, rows if shortcut is None else _blocks(shortcut, channels)]
        descriptors += [target if residual is y else _descriptor(residual, by_phase, box), target]
    return descriptors if tile.rest else [*descriptors, None, None, None, None]


def _blocks(tensor: Tensor, *extents: int) -> Any:
    """In blocks that are one step deep."""
    return _descriptor(as_aligned(tensor), tensor.shape, (*extents, STEP_BYTES // tensor.element_size()))


def _descriptor(dense: Tensor, shape: tuple[int, ...], block: tuple[int, ...]) -> Any:
    return TensorDescriptor(dense, list(shape), list(_strides(shape)), list(block))


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
