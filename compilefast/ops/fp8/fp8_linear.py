"""Linear layers on e4m3 operands, each given as (values, scales) like the result of `quantize_rows`.

GEGLU's result has a scale for each `GROUP` values of a row, since a tile sees no more of the row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch, fp8, trials
from compilefast.ops.dispatch import GluonKernel, PlainKernel
from compilefast.ops.fp8 import fp8_linear_kernel, matmul
from compilefast.ops.fp8.fp8_linear_kernel import GROUP
from compilefast.ops.fp8.matmul import Tiles
from compilefast.ops.fp8.quantize import quantize_rows_reference, saturated
from compilefast.ops.linear.geglu import geglu_reference
from compilefast.ops.operands import MAX_TMA_ROWS, cdiv

TILES = (Tiles(128, 32, stages=5, cost=10.2), Tiles(64, 16, stages=7, cost=6.5))
# In e4m3, 16 columns are too narrow for a swizzled store, and 256 fit beside the slots.
E4M3_TILES = (TILES[0], Tiles(256, 0, stages=4, cost=14.0))
GEGLU_TILES = (Tiles(2 * GROUP, 0, stages=4),)


def fp8_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    y = x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    if not _fits(x, x_scales, y):
        return y.copy_(_product(x, x_scales, weight, weight_scales, bias))
    _launch(x, x_scales, weight, weight_scales, bias, y, dtype)
    return y


def fp8_linear_into(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, stream: Tensor
) -> Tensor:
    """As `linear_into`: it overwrites `stream`, which must have no later use."""
    if not _fits(x, x_scales, stream) or not stream.is_contiguous() or stream.data_ptr() % 16:
        return (stream + _product(x, x_scales, weight, weight_scales, None)).to(stream.dtype).contiguous()
    _launch(x, x_scales, weight, weight_scales, None, stream, stream.dtype, accumulates=True)
    return stream


def fp8_linear_to_e4m3(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """For scales that bring the result within e4m3's range. Where rounding takes it beyond, it saturates."""
    operands = x, x_scales, weight, weight_scales, None
    if not _fits(x, x_scales, x.new_empty(len(weight), dtype=torch.float16)):
        return saturated(_product(*operands))
    if not trials.admits(GluonKernel.FP8_MATMUL, x.device, e4m3_trial, fp8.E4M3):
        return saturated(fp8_linear(*operands, torch.float16))
    y, multiprocessors = x.new_empty((*x.shape[:-1], len(weight))), dispatch.card(x.device).multiprocessors
    matmul.launch(E4M3_TILES, *operands, y, None, False, torch.float16, multiprocessors)
    return y


def fp8_linear_geglu(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns (values, scales). `dtype` is the model's."""
    rows, width = x.shape[:-1], len(weight) // 2
    groups = cdiv(width, GROUP)
    if not _fits(x, x_scales, x.new_empty(width, dtype=dtype), gated=True):
        y = geglu_reference(_product(x, x_scales, weight, weight_scales, bias))
        values, scales = quantize_rows_reference(F.pad(y, (0, -width % GROUP)).unflatten(-1, (groups, GROUP)))
        return values.flatten(-2)[..., :width].contiguous(), scales
    y, y_scales = x.new_empty((*rows, width)), x.new_empty((*rows, groups), dtype=torch.float32)
    _launch(x, x_scales, weight, weight_scales, bias, y, dtype, y_scales)
    return y, y_scales


def why_slow(device: torch.device) -> str | None:
    """The reason that FP8 would be slower than 16 bits on `device`, if one is known. Launches nothing."""
    off = dispatch.kernels_off(device)
    if reason := off.get(dispatch.EVERY_KERNEL):
        return f"FP8 is only emulated, because {reason}"
    if reason := off.get(GluonKernel.FP8_MATMUL):
        return f"the fast FP8 matrix product is off, because {reason}"
    for kernel in (PlainKernel.FP8_MATMUL, PlainKernel.FP8_CONVOLUTION):
        if reason := off.get(kernel):
            return f"the {kernel} is only emulated, because {reason}"
    return None


def _fits(x: Tensor, x_scales: Tensor, like_y: Tensor, gated: bool = False) -> bool:
    depth = x.shape[-1]
    if not (fp8.runs_kernel(like_y) and depth % fp8.ALIGNMENT == 0 and 0 < x.numel() <= MAX_TMA_ROWS * depth):
        return False
    # The plain kernel has run on Hopper, where it stands in for a Gluon kernel that is off.
    return dispatch.card(x.device).has_warpgroup_mma or trials.admits(
        PlainKernel.FP8_MATMUL, x.device, plain_trial, like_y.dtype, gated, x_scales.ndim == x.ndim
    )


def _launch(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, y: Tensor,
    dtype: torch.dtype, y_scales: Tensor | None = None, accumulates: bool = False,
) -> None:  # fmt: skip
    operands = x, x_scales, weight, weight_scales, bias
    gated, grouped = y_scales is not None, x_scales.ndim == x.ndim
    if trials.admits(GluonKernel.FP8_MATMUL, x.device, trial, dtype, gated, grouped):
        choices, multiprocessors = GEGLU_TILES if gated else TILES, dispatch.card(x.device).multiprocessors
        matmul.launch(choices, *operands, y, y_scales, accumulates, dtype, multiprocessors)
    else:
        fp8_linear_kernel.launch(*operands, y, y_scales, accumulates)


def trial(device: torch.device, dtype: torch.dtype, gated: bool, grouped: bool) -> Iterator[trials.Outcome]:
    launch = partial(matmul.launch, dtype=dtype, multiprocessors=trials.MULTIPROCESSORS)
    launchers = [partial(launch, [tiles]) for tiles in (GEGLU_TILES if gated else TILES)]
    return _outcomes(launchers, device, dtype, gated, grouped)


def e4m3_trial(device: torch.device, dtype: torch.dtype) -> Iterator[trials.Outcome]:
    x, weight, scales = trials.random_operands((136, 1040), (176, 1040), (176,))
    operands = x.to(dtype), scales[:136].sigmoid(), weight.to(dtype), scales.sigmoid()
    x, x_scales, weight, scales = (tensor.to(device) for tensor in operands)
    expected = _product(*operands, None).double()
    for tiles in E4M3_TILES:
        y = x.new_zeros((len(x), len(weight)))
        matmul.launch(
            [tiles], x, x_scales, weight, scales, None, y, None, False, torch.float16, trials.MULTIPROCESSORS
        )
        yield trials.Outcome(y.float(), expected, tolerance=0.1)


def plain_trial(
    device: torch.device, dtype: torch.dtype, gated: bool, grouped: bool
) -> Iterator[trials.Outcome]:
    return _outcomes([fp8_linear_kernel.launch], device, dtype, gated, grouped)


def _outcomes(
    launchers: Sequence[Callable[..., None]],
    device: torch.device,
    dtype: torch.dtype,
    gated: bool,
    grouped: bool,
) -> Iterator[trials.Outcome]:
    """Edges that fill no tile, and deep enough to go round the slots."""
    rows, width, depth = 136, 176, 1040
    outputs = 2 * width if gated else width
    scales_shape = (rows, cdiv(depth, GROUP)) if grouped else (rows,)
    x, x_scales, weight, weight_scales, bias, stream = trials.random_operands(
        (rows, depth), scales_shape, (outputs, depth), (outputs,), (outputs,), (rows, width)
    )
    x, weight, bias, stream = x.to(fp8.E4M3), weight.to(fp8.E4M3), bias.to(dtype), stream.to(dtype)
    x_scales, weight_scales = x_scales.sigmoid(), weight_scales.sigmoid() * 4 * depth**-0.5
    product = _product(x, x_scales.double(), weight, weight_scales.double(), bias)
    x, x_scales, *_ = operands = [tensor.to(device) for tensor in (x, x_scales, weight, weight_scales, bias)]
    for launch in launchers:
        if gated:
            values, scales = x.new_zeros((rows, width)), x_scales.new_zeros((rows, cdiv(width, GROUP)))
            launch(*operands, values, scales, False)
            found = values.float() * scales.repeat_interleave(GROUP, -1)[:, :width]
            yield trials.Outcome(found, geglu_reference(product), tolerance=0.1)  # e4m3 rounds by up to 1/17
        else:
            for accumulates in (False, True):
                launch(*operands, found := stream.to(device, copy=True), None, accumulates)
                yield trials.Outcome(found, product + stream if accumulates else product)


def _product(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None
) -> Tensor:
    is_grouped = x_scales.ndim == x.ndim
    scales = x_scales.repeat_interleave(GROUP, -1)[..., : x.shape[-1]] if is_grouped else x_scales[..., None]
    product = F.linear(x.float() * scales, weight.float() * weight_scales[:, None])
    return product if bias is None else product + bias
