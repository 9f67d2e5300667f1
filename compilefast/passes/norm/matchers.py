"""Calls that return a map and its moments (see `ops/norm/moments.py`)."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from compilefast.graph.nodes import Spec, emit, is_call, spec
from compilefast.ops import dispatch
from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.conv.winograd_output import measured_winograd_output
from compilefast.ops.norm.moments import MAX_IMAGE_ELEMENTS, STRIP, measure


def is_worth_measuring(node: Node) -> bool:
    """Whether the map fills the kernels' blocks and, on a GPU, is of the kind that they were timed on.

    Elsewhere the references run, and take any map.
    """
    shape, dtype, device = spec(node)
    if len(shape) < 3 or shape[-1] < STRIP or shape[-1] % 8 or 0 in shape or not dtype.is_floating_point:
        return False
    if device.type != "cuda":
        return True
    return (
        dtype.itemsize == 2
        and math.prod(shape[1:]) <= MAX_IMAGE_ELEMENTS  # or the reference would copy the map in fp32
        and not dispatch.why_no_kernels(device)
        and dispatch.card(device).has_warpgroup_mma
    )


def emit_measured(
    before: Node, target: Callable[..., Any], *args: Any, shape: Sequence[int] | None = None
) -> Node:
    """Insert such a call, and return its map."""
    pair = emit(before, target, *args)
    pair.meta["spec"] = None
    return emit(before, operator.getitem, pair, 0, shape=shape)


def moments_beside(node: Node) -> Node | None:
    """The moments that came with this map, if any did. Their shape shows one chunk for any number."""
    if not is_call(node, operator.getitem) or not is_call(
        node.args[0], conv_gemm, measure, measured_winograd_output
    ):
        return None
    shape, dtype, device = spec(node)
    moments = emit(node, operator.getitem, node.args[0], 1)
    moments.meta["spec"] = Spec(
        (shape[0], shape[-1], 1, 4), torch.promote_types(dtype, torch.float32), device
    )
    return moments
