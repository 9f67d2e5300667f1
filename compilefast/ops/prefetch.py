"""A kernel starts moving the weights of the next product into L2, which they have left since the last step.

It asks for the first columns of every row, with which each of that product's programs begins. The next
kernel before the same product asks for the columns after those. Nothing waits for a request, and L2 is
coherent, so no result depends on this, and it may come before `await_inputs`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from compilefast.ops.toolchain import INTERPRETED, jit, tl

CACHE_SHARE = 1 / 12  # Of L2, for one kernel. An H100's memory delivers that while a norm runs.
LINE_BYTES = 128
MIN_ROW_BYTES = 256  # Shorter runs waste the memory's time.
MAX_ROW_BYTES = 2**16


class Upcoming(NamedTuple):
    weight: Tensor
    rows: int  # one for each of the product's outputs
    turn: int  # how many kernels have asked for some of it already


class Request(NamedTuple):
    """A kernel's arguments, in bytes. It takes an address, since a pointer's type could cost a variant."""

    address: int = 0
    rows: int = 0
    stride: int = 0
    size: int = 0


def request_for(upcoming: Upcoming | None) -> Request:
    if upcoming is None or not upcoming.weight.is_cuda:
        return Request()
    return share_of(upcoming, int(CACHE_SHARE * _cache_bytes(upcoming.weight.device)))


@functools.cache
def _cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size


def share_of(upcoming: Upcoming, most_bytes: int) -> Request:
    """Nothing, unless the weight lies in evenly spaced, aligned rows."""
    weight, rows, turn = upcoming
    row_bytes = stride = weight.nbytes // rows
    span = 1 + sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    if weight.ndim == 2 and weight.stride(1) == 1:
        stride = weight.stride(0) * weight.element_size()
    elif span != weight.numel():
        return Request()
    share = min(most_bytes // rows // LINE_BYTES * LINE_BYTES, MAX_ROW_BYTES)
    address, size = weight.data_ptr() + turn * share, min(share, row_bytes - turn * share)
    if share < MIN_ROW_BYTES or size <= 0 or (address | stride | size) % 16:
        return Request()
    return Request(address, rows, stride, size)


@jit
def prefetch_upcoming(request: tl.tuple, lanes: tl.tensor, PDL: tl.constexpr) -> None:
    """Every program calls this, and takes its part of the rows. `lanes` numbers its threads."""
    if not INTERPRETED:
        program = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
        programs = tl.num_programs(0) * tl.num_programs(1)
        if PDL:  # The cards that launch dependents have TMA.
            _prefetch_rows(request, lanes, program, programs)
        else:
            _prefetch_sectors(request, lanes, program, programs)


@jit
def _prefetch_rows(request: tl.tuple, lanes: tl.tensor, program: tl.tensor, programs: tl.tensor) -> None:
    address, rows, stride, size = request
    place = lanes % 32 * (lanes.shape[0] // 32) + lanes // 32  # A warp makes its requests one by one.
    for start in range(program, rows, programs * lanes.shape[0]):
        row = start + place.to(tl.int64) * programs
        tl.inline_asm_elementwise(
            "{ .reg .pred wanted; setp.ne.b32 wanted, $2, 0;"
            " @wanted cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r",
            [address + row * stride, tl.where(row < rows, size, 0)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@jit
def _prefetch_sectors(request: tl.tuple, lanes: tl.tensor, program: tl.tensor, programs: tl.tensor) -> None:
    address, rows, stride, size = request
    sectors = size // 32
    for start in range(program * lanes.shape[0], rows * sectors, programs * lanes.shape[0]):
        sector = tl.minimum(start + lanes, rows * sectors - 1)
        addresses = address + (sector // sectors).to(tl.int64) * stride + sector % sectors * 32
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
        )
