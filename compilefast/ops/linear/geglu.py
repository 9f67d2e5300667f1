"""gated: y = value * activation(gate).  geglu: y = h[..., :n] * gelu(h[..., n:])"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.operands import as_rows, cdiv, vector_size
from compilefast.ops.primitives import await_inputs, gelu, sigmoid2, silu, vector_block
from compilefast.ops.toolchain import jit, tl

BLOCK_VECTORS = 256
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


@jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """One of `ACTIVATIONS`, of fp32 `x`. `EXACT` is for a result that stays in fp32."""
    if ACTIVATION == "silu":
        result = silu(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is the logistic of 2z.
        result = x * sigmoid2(x * (-2.302208198144325 - 0.1029432395800235 * x * x))
    else:
        result = gelu(x, EXACT)
    return result


@jit
def _geglu_swiglu_kernel(
    value: tl.tensor, value_stride: tl.int64, gate: tl.tensor, gate_stride: tl.int64, y: tl.tensor,
    rows: tl.int64, row_vectors: tl.int32,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, column = vector_block(tl.program_id(0), row_vectors, BLOCK)
    channel = column * VECTOR + tl.arange(0, VECTOR)[None, :]
    inside = row < rows
    await_inputs(PDL)
    values = tl.load(value + row * value_stride * VECTOR + channel, inside).to(tl.float32)
    gates = tl.load(gate + row * gate_stride * VECTOR + channel, inside).to(tl.float32)
    product = values * activate(gates, ACTIVATION, y.dtype.element_ty == tl.float32)
    tl.store(y + row * row_vectors * VECTOR + channel, product, inside)


def gated(value: Tensor, gate: Tensor, activation: str) -> Tensor:
    if not dispatch.runs_kernel(value, (gate, value.shape)):
        return gated_reference(value, gate, activation)
    width = value.shape[-1]
    vector = vector_size(value, width)
    y = value.new_empty(value.shape)
    dispatch.launch(
        _geglu_swiglu_kernel, (cdiv(y.numel(), BLOCK_VECTORS * vector),), y.device,
        *as_rows(value, vector, y), *as_rows(gate, vector, y), y, y.numel() // width, width // vector,
        ACTIVATION=activation, BLOCK=BLOCK_VECTORS, VECTOR=vector,
    )  # fmt: skip
    return y


def gated_reference(value: Tensor, gate: Tensor, activation: str) -> Tensor:
    return (value * ACTIVATIONS[activation](gate)).contiguous()


def geglu(h: Tensor) -> Tensor:
    value, gate = h.chunk(2, -1)
    return gated(value, gate, "gelu")


def geglu_reference(h: Tensor) -> Tensor:
    value, gate = h.chunk(2, -1)
    return gated_reference(value, gate, "gelu")
