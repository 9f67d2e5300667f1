"""`linear_geglu` in plain Triton, for cards without Hopper's matrix instructions."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, plain_gemm, trials
from compilefast.ops.linear.geglu import geglu_reference
from compilefast.ops.operands import as_dense, as_rows, cdiv
from compilefast.ops.plain_gemm import add_product, banded_tile
from compilefast.ops.primitives import await_inputs, gelu
from compilefast.ops.toolchain import jit, tl

ROWS = 128
COLUMNS = 64  # Of the output; the product's tile is twice as wide.


def pays(card: dispatch.Card, depth: int, width: int) -> bool:
    """For each row, the library would write the value and the gate. That `geglu` reads them is not counted.

    So ours is taken up to 700 inputs. Where it was timed, on an H100, it lost to cuBLAS at 1280.
    """
    return plain_gemm.pays(card, 4 * depth * cdiv(width, COLUMNS) * COLUMNS, 4 * depth * width, 4 * width)


def is_taken(x: Tensor, weight: Tensor) -> bool:
    is_wanted = pays(dispatch.card(x.device), weight.shape[1], len(weight) // 2)
    return is_wanted and trials.admits(dispatch.PlainKernel.GEGLU, x.device, trial, x.dtype)


@jit
def _plain_geglu_kernel(
    x: tl.tensor, x_stride: tl.int64, weight: tl.tensor, weight_stride: tl.int64, bias: tl.tensor,
    y: tl.tensor, rows: tl.int32, width_vectors: tl.int32, depth_vectors: tl.int32, has_bias: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP_BYTES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    width = width_vectors * 8
    row_tile, column_tile = banded_tile(tl.cdiv(rows, ROWS), tl.cdiv(width, COLUMNS))
    row = row_tile * ROWS + tl.arange(0, ROWS)
    # Each value lies beside its gate, and so in the same thread.
    index = tl.arange(0, 2 * COLUMNS)
    channel = tl.minimum(column_tile * COLUMNS + index // 2, width - 1) + index % 2 * width
    x_rows, weight_rows = x + tl.minimum(row, rows - 1) * x_stride * 8, weight + channel * weight_stride * 8
    await_inputs(PDL)

    both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
    both = add_product(both, x_rows, weight_rows, depth_vectors * 8, STEP_BYTES)
    both += tl.load(bias + channel, has_bias != 0, 0.0).to(tl.float32)[None, :]
    value, gate = both.reshape(ROWS, COLUMNS, 2).split()
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row[:, None] < rows) & (column < width)
    tl.store(y + row[:, None].to(tl.int64) * width + column, value * gelu(gate, False), inside)


def launch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    width, depth = weight.shape[0] // 2, weight.shape[1]
    rows = x.numel() // depth
    y = x.new_empty((*x.shape[:-1], width))
    dispatch.launch(
        _plain_geglu_kernel, (cdiv(rows, ROWS) * cdiv(width, COLUMNS),), x.device,
        *as_rows(x, 8, y), *as_rows(weight, 8, y), as_dense(bias, y), y,
        rows, width // 8, depth // 8, int(bias is not None),
        ROWS=ROWS, COLUMNS=COLUMNS, STEP_BYTES=plain_gemm.STEP_BYTES,
        num_warps=4, num_stages=plain_gemm.STAGES,
    )  # fmt: skip
    return y


def trial(device: torch.device, dtype: torch.dtype) -> Iterator[trials.Outcome]:
    """Edges that fill no tile, and deep enough to go round the stages."""
    rows, width, depth = 136, 72, 200
    x, weight, bias = trials.random_operands((rows, depth), (2 * width, depth), (2 * width,))
    operands = [tensor.to(dtype) for tensor in (x, weight * depth**-0.5, bias)]
    expected = geglu_reference(F.linear(*(tensor.double() for tensor in operands)))
    yield trials.Outcome(launch(*(tensor.to(device) for tensor in operands)), expected)
