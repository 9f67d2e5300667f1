"""The ops that mix a map's rows: convolutions, upsampling, padding and GroupNorm.

Every map is split evenly by its own height, or is whole if it has fewer rows than there are ranks. A
convolution fetches the rows that its share of the result reads, runs on those as it did on the whole map, and
drops the rows at which it saw padding that the whole map does not have.
So it is still one that the passes fuse.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from compilefast.graph.holes import Hole, Window
from compilefast.graph.nodes import arguments, aten, is_call, permuted, same_dtype, shape
from compilefast.ops.norm.normalize import normalize
from compilefast.parallel.attention import ATTENTION, split_attention
from compilefast.parallel.follow import Follower, Mixer, add, sliced
from compilefast.parallel.layers import call_layer, hold_result, layer_on_share
from compilefast.parallel.moments import moments_of_all
from compilefast.parallel.rules import local_shape
from compilefast.parallel.shares import Share

_ROWS = 2
_UPSAMPLE = aten.upsample_nearest2d.vec


class Patches:
    def __init__(self, by_heads: bool, may_be_stale: bool) -> None:
        self._may_be_stale = may_be_stale
        self._moments: dict[Node, Node] = {}  # of each norm
        self.mixers: dict[Any, Mixer] = {
            aten.conv2d.default: self._convolution,
            Hole: self._layer,
            _UPSAMPLE: self._resizing,
            aten.pad.default: self._resizing,
            aten.group_norm.default: self._group_norm,
            aten.silu.default: self._silu,
            ATTENTION: functools.partial(split_attention, by_heads=by_heads, may_be_stale=may_be_stale),
        }

    def _convolution(self, follower: Follower, node: Node) -> bool:
        _, weight, bias, *_ = arguments(node)
        window = window_of(node)
        if not window or weight in follower.shares or bias in follower.shares:
            return False

        def convolve(rows: Node, sizes: list[int]) -> Node:
            return add(node, node.target, rows, *node.args[1:], like=node, sizes=sizes, kwargs=node.kwargs)

        if found := self._by_rows(follower, node, shape(node), window, convolve):
            follower.hold(node, *found)
        return True

    def _layer(self, follower: Follower, node: Node) -> bool:
        hole: Any = node.target
        if not (window := window_of(node)):
            return layer_on_share(follower, node)
        convolve = functools.partial(call_layer, node)
        if found := self._by_rows(follower, node, hole.result.shape, window, convolve):
            hold_result(follower, node, *found)
        return True

    def _by_rows(
        self,
        follower: Follower,
        node: Node,
        whole: Sequence[int],
        window: Window,
        convolve: Callable[[Node, list[int]], Node],
    ) -> tuple[Share, Node] | None:
        """This rank's rows of a convolution's `whole` result, unless every rank computes them all."""
        x, (reach, stride, padding) = arguments(node)[0], window
        height, (rank, ranks) = shape(x)[_ROWS], (follower.team.rank, follower.team.size)
        if whole[_ROWS] < ranks:
            follower.keep_whole(node)
            return None
        share = Share.even(_ROWS, whole[_ROWS], ranks)
        # A window starts on the grid of the stride. That of a doubled map is made of whole pairs.
        unit, above = 2 if _doubles_rows(x) and stride == 1 else 1, -(-padding // stride)
        bounds = [((a - above) * stride, (b - 1) * stride - padding + reach) for ((a, b),) in share.spans]
        read = Share.of(_ROWS, ([(max(0, a - a % unit), min(height, b + b % unit))] for a, b in bounds))
        (start, stop), (first, last) = read.spans[rank][0], share.spans[rank][0]
        sizes = list(whole)
        sizes[_ROWS] = (stop - start + 2 * padding - reach) // stride + 1
        result = convolve(self._window(follower, x, read), sizes)
        return share, sliced(node, result, _ROWS, ((first - start // stride, last - start // stride),))

    def _window(self, follower: Follower, x: Node, window: Share) -> Node:
        """The rows are fetched before the op that the passes would fuse with the convolution."""
        if _doubles_rows(x):
            return _doubled(follower, x, window, self._may_be_stale)
        if _pads_rows(x):
            return _padded(follower, x, window, self._may_be_stale)
        # Stale rows are those that the convolution itself read a step ago.
        if is_call(x, aten.silu.default) and x.args[0] in self._moments and not self._may_be_stale:
            return self._normalized(follower, arguments(x)[0], window, silu=True)
        return follower.take(x, window, self._may_be_stale)

    def _resizing(self, follower: Follower, node: Node) -> bool:
        if node.args[0] not in follower.shares or not (_doubles_rows(node) or _pads_rows(node)):
            return False
        share = Share.even(_ROWS, shape(node)[_ROWS], follower.team.size)
        if not all(share.sizes):
            return False
        follower.hold(node, share, self._window(follower, node, share))
        return True

    def _group_norm(self, follower: Follower, node: Node) -> bool:
        x, groups, weight, bias, *_ = arguments(node)
        share = follower.shares.get(x)
        if not share or share.dim < _ROWS or not all(share.sizes):
            return False
        if not (weight and bias and same_dtype(node, x)) or {weight, bias} & follower.shares.keys():
            return False
        patch = _to_last(node, follower.take(x, share))
        self._moments[node] = moments_of_all(node, patch, groups, follower.team, self._may_be_stale)
        follower.hold(node, share, self._normalized(follower, node, share, silu=False))
        return True

    def _silu(self, follower: Follower, node: Node) -> bool:
        norm = arguments(node)[0]
        if norm in self._moments:
            share = follower.shares[norm]
            follower.hold(node, share, self._normalized(follower, norm, share, silu=True))
        return norm in self._moments

    def _normalized(self, follower: Follower, norm: Node, share: Share, silu: bool) -> Node:
        x, groups, weight, bias, eps, *_ = arguments(norm)
        patch, moments = _to_last(norm, follower.take(x, share)), self._moments[norm]
        args = patch, moments, None, None, weight, bias, groups, eps, silu
        result = add(norm, normalize, *args, like=norm, sizes=shape(patch))
        result.meta["whole_shape"] = shape(norm)
        return permuted(norm, result, [0, len(shape(x)) - 1, *range(1, len(shape(x)) - 1)])


def window_of(node: Node) -> Window | None:
    """If `node` convolves a batch of maps, and each row of its result reads some of their own."""
    window = node.target.mixing.window if isinstance(node.target, Hole) else None
    if is_call(node, aten.conv2d.default):
        _, weight, _, strides, paddings, dilations, _ = arguments(node)
        window = Window.of(shape(weight)[2], strides[0], paddings[0], dilations[0])
    if window is None or window.padding >= window.reach:
        return None
    return window if len(shape(arguments(node)[0])) == 4 else None


def _to_last(before: Node, x: Node) -> Node:
    return permuted(before, x, [0, *range(2, len(shape(x))), 1])


def _doubles_rows(node: Node) -> bool:
    """Whether row i is a copy of row i // 2. To fit a skip connection, the last one may be missing."""
    if not is_call(node, _UPSAMPLE):
        return False
    x, size, factors = arguments(node)
    rows = torch.arange(shape(x)[_ROWS], dtype=torch.float32, device="cpu").view(1, 1, -1, 1)
    sources = _UPSAMPLE(rows, size and [size[0], 1], factors and [factors[0], 1.0])
    return sources.flatten().tolist() == [row // 2 for row in range(shape(node)[_ROWS])]


def _doubled(follower: Follower, node: Node, share: Share, may_be_stale: bool) -> Node:
    x, size, factors = arguments(node)
    halved = Share.of(_ROWS, ([(a // 2, -(-b // 2))] for ((a, b),) in share.spans))
    small = follower.take(x, halved, may_be_stale)
    sizes = local_shape(shape(node), halved, follower.team.rank)
    sizes[_ROWS] *= 2
    scaling = size and sizes[_ROWS:], factors and [2.0, factors[1]]
    large = add(node, _UPSAMPLE, small, *scaling, like=node, sizes=sizes)
    ((start, stop),) = share.spans[follower.team.rank]
    return sliced(node, large, _ROWS, ((start % 2, start % 2 + stop - start),))


def _pads_rows(node: Node) -> bool:
    if not is_call(node, aten.pad.default) or len(shape(node)) != 4:
        return False
    _, widths, mode, _ = arguments(node)
    return mode == "constant" and len(widths) == 4 and min(widths) >= 0


def _padded(follower: Follower, node: Node, share: Share, may_be_stale: bool) -> Node:
    x, (left, right, top, _), *filling = arguments(node)
    inner, rank = share.within(top, top + shape(x)[_ROWS]), follower.team.rank
    ((start, stop),) = share.spans[rank]
    above = max(0, min(top, stop) - start)
    widths = [left, right, above, stop - start - above - inner.sizes[rank]]
    rows, sizes = follower.take(x, inner, may_be_stale), local_shape(shape(node), share, rank)
    return add(node, aten.pad.default, rows, widths, *filling, like=node, sizes=sizes)
