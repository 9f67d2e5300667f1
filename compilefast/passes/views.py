"""Reading a node as another one that has the same values: a cast of it, or a piece of it."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compilefast.graph.nodes import arguments, aten, is_call, shape, spec

_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.type_as.default, aten._to_copy.default)
NEAREST = (aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec)  # They only repeat values.
_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Piece(NamedTuple):
    whole: Node
    dim: int  # not negative
    start: int
    stop: int


def is_float(node: Any) -> bool:
    """Whether it is a tensor in one of the formats that models compute in."""
    return isinstance(node, Node) and spec(node) is not None and spec(node).dtype in _FLOATS


def cast_source(node: Any) -> Node | None:
    """What `node` is a cast of, from one such format to another on the same device."""
    if not is_call(node, *_CASTS):
        return None
    source = node.args[0]
    return (
        source if is_float(source) and is_float(node) and spec(source).device == spec(node).device else None
    )


def before_widening(node: Node) -> Node:
    """The narrowest tensor that has exactly these values."""
    while (source := cast_source(node)) and spec(source).dtype.itemsize < spec(node).dtype.itemsize:
        node = source
    return node


def only_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def after_casts(node: Node) -> Node:
    """The last of the casts that follow `node`, for as long as nothing else reads it."""
    while (reader := only_reader(node)) and cast_source(reader) is node:
        node = reader
    return node


def as_piece(node: Node) -> Piece | None:
    """The range of one dimension that `node` is. `select` and `unbind` go on to drop that dimension."""
    if is_call(node, aten.slice.Tensor):
        whole, dim, start, stop, step = arguments(node)
        if step != 1:
            return None
        start, size = range(shape(whole)[dim])[start:stop].start, shape(node)[dim]
    elif is_call(node, aten.select.int):
        whole, dim, index = arguments(node)
        start, size = index % shape(whole)[dim], 1
    elif is_call(node, operator.getitem) and is_call(node.args[0], aten.unbind.int):
        (whole, dim), start, size = arguments(node.all_input_nodes[0]), arguments(node)[1], 1
    elif is_call(node, operator.getitem) and is_call(node.args[0], *_SPLITS):
        split, index = arguments(node)
        whole, sizes, dim = arguments(split)
        if is_call(split, aten.chunk.default):
            sizes = -(-shape(whole)[dim] // sizes)
        start, size = index * sizes if isinstance(sizes, int) else sum(sizes[:index]), shape(node)[dim]
    else:
        return None
    return Piece(whole, dim % len(shape(whole)), start, start + size)
