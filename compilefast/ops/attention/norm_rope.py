"""Q = rope(norm(q)), K = rope(norm(k)) and V = v, each [B, L, H*D], joined along the tokens of two streams.

The norm is RMSNorm or LayerNorm, of each head or across all. RoPE turns a head's first R channels in pairs:

    y[i] = x[i] cos[i] - x[j] sin[i]        y[j] = x[j] cos[j] + x[i] sin[j]

The tables are [B, L, H, R] in any float type, where B, L and H may be 1. The rotations differ in their pairs:

    neighbours  i is even, and j = i + 1
    complex     the same, but both turn by cos[i] and sin[j], so a complex table read as reals serves as both
    halves      j = i + R / 2
"""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops import dispatch
from compilefast.ops.attention.norm_rope_kernel import norm_rope_kernel
from compilefast.ops.operands import aligned_or, cdiv, next_power_of_2, vector_size

MAX_WIDTH = 16384
MAX_PIECES = 4
MAX_WARPS = 16

NormKind = Literal["rms", "layer"]
Rotation = Literal["neighbours", "complex", "halves"]


class Form(NamedTuple):
    head_size: int
    norm: NormKind | None = None
    across_heads: bool = False
    eps: float = 0.0
    rotation: Rotation | None = None


class Stream(NamedTuple):
    """The operands for one run of tokens, such as the prompt's. Without tables it is not turned."""

    q: Tensor
    k: Tensor | None = None
    v: Tensor | None = None
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None

    @property
    def parts(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.q, self.k, self.v

    @property
    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.q_weight, self.k_weight, self.q_bias, self.k_bias


class Tiles(NamedTuple):
    heads: int
    channels: int
    warps: int


@functools.cache
def choose_tiles(heads: int, head_size: int, vector: int) -> Tiles:
    """One vector of each piece to a thread, in the fewest warps that hold a token in a few pieces."""
    channels = next_power_of_2(head_size)
    threads = max(next_power_of_2(cdiv(heads, MAX_PIECES)) * channels // vector, 32)
    return Tiles(threads * vector // channels, channels, min(threads // 32, MAX_WARPS))


def norm_rope(*operands: Any) -> tuple[Tensor, ...]:
    """Takes the fields of one `Stream` or two, then a `Form`. Returns Q, and K and V if they are given."""
    streams, form = _unpacked(operands)
    return _launch(streams, form) if _fits(streams, form) else norm_rope_reference(*operands)


def norm_rope_reference(*operands: Any) -> tuple[Tensor, ...]:
    streams, form = _unpacked(operands)
    queries = [_rotated(_normalized(s.q, s.q_weight, s.q_bias, form), s, form) for s in streams]
    keys = [
        _rotated(_normalized(s.k, s.k_weight, s.k_bias, form), s, form) for s in streams if s.k is not None
    ]
    values = [s.v for s in streams if s.v is not None]
    return tuple(torch.cat(parts, 1).contiguous() for parts in (queries, keys, values) if parts)


def _unpacked(operands: tuple[Any, ...]) -> tuple[list[Stream], Form]:
    """They come flat, since that is how a graph passes tensors."""
    count = len(Stream._fields)
    starts = range(0, len(operands) - 1, count)
    return [Stream(*operands[start : start + count]) for start in starts], operands[-1]


def _normalized(x: Tensor, weight: Tensor | None, bias: Tensor | None, form: Form) -> Tensor:
    if form.norm is None:
        return x
    dtype = functools.reduce(torch.promote_types, (t.dtype for t in (x, weight, bias) if t is not None))
    rows = (x if form.across_heads else x.unflatten(-1, (-1, form.head_size))).to(dtype)
    weight, bias = (None if parameter is None else parameter.to(dtype) for parameter in (weight, bias))
    if form.norm == "layer":
        normal = F.layer_norm(rows, rows.shape[-1:], weight, bias, form.eps)
    else:
        normal = F.rms_norm(rows, rows.shape[-1:], weight, form.eps)
        normal = normal if bias is None else normal + bias
    return normal.reshape(x.shape).to(x.dtype)


def _rotated(x: Tensor, stream: Stream, form: Form) -> Tensor:
    if stream.cos is None or stream.sin is None:
        return x
    dtype = torch.promote_types(x.dtype, torch.float32)
    cos, sin, heads = stream.cos.to(dtype), stream.sin.to(dtype), x.unflatten(-1, (-1, form.head_size))
    turning, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    if form.rotation == "complex":
        cos, sin = cos[..., 0::2].repeat_interleave(2, -1), sin[..., 1::2].repeat_interleave(2, -1)
    if form.rotation == "halves":
        first, second = turning.chunk(2, -1)
        partners = torch.cat([-second, first], -1)
    else:
        partners = torch.stack([-turning[..., 1::2], turning[..., 0::2]], -1).flatten(-2)
    turned = torch.addcmul(turning * cos, partners, sin).to(x.dtype)
    return (torch.cat([turned, rest], -1) if rest.numel() else turned).flatten(2)


def _fits(streams: list[Stream], form: Form) -> bool:
    first = streams[0]
    if (
        len(streams) > 2
        or first.q.ndim != 3
        or first.q.shape[0] * sum(s.q.shape[1] for s in streams) >= 2**31
    ):
        return False
    widths = [0 if part is None else part.shape[-1] for part in first.parts]
    tables = [table for s in streams for table in (s.cos, s.sin) if table is not None]
    parameters = [parameter for s in streams for parameter in s.parameters if parameter is not None]
    return (
        all(width % form.head_size == 0 and width <= MAX_WIDTH for width in widths)
        and all(_stream_fits(stream, first, widths, form) for stream in streams)
        and all(tensor.device == first.q.device for tensor in (*tables, *parameters))
        and len({(table.dtype, table.shape[-1]) for table in tables}) == (form.rotation is not None)
        and len({parameter.dtype for parameter in parameters}) <= 1
    )


def _stream_fits(stream: Stream, first: Stream, widths: list[int], form: Form) -> bool:
    """One kernel serves Q and K of both streams, so all have a weight or none, and a bias or none."""
    parts = [(first.q.shape[0], stream.q.shape[1], width) if width else None for width in widths]
    parameters = [
        (width if form.across_heads else form.head_size,) if width and like is not None else None
        for like in (first.q_weight, first.q_bias)
        for width in widths[:2]
    ]
    found = [None if tensor is None else tensor.shape for tensor in (*stream.parts, *stream.parameters)]
    return (
        found == [*parts, *parameters]
        and dispatch.runs_kernel(first.q, *((part, part.shape) for part in stream.parts if part is not None))
        and _tables_fit(stream, form)
    )


def _tables_fit(stream: Stream, form: Form) -> bool:
    if stream.cos is None or stream.sin is None:
        return stream.cos is stream.sin
    *rows, turned = stream.cos.shape
    wholes = [(*x.shape[:2], x.shape[2] // form.head_size) for x in (stream.q, stream.k) if x is not None]
    return (
        stream.cos.shape == stream.sin.shape
        and len(rows) == 3
        and all(size in (1, full) for whole in wholes for size, full in zip(rows, whole, strict=True))
        and turned in range(2, form.head_size + 1, 2)
    )


def _is_aligned(x: Tensor, vector: int) -> bool:
    steps = [step for size, step in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    is_dense = x.stride(-1) == 1 and all(step % vector == 0 for step in steps)
    return is_dense and x.data_ptr() % min(vector * x.element_size(), 16) == 0


def _strided(vector: int, *tensors: Tensor) -> list[Any]:
    """Tensors of one shape, copied only if need be, and their common strides in vectors: 0 to broadcast."""
    if not all(_is_aligned(x, vector) and x.stride() == tensors[0].stride() for x in tensors):
        tensors = tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)
    sizes, steps = tensors[0].shape[:-1], tensors[0].stride()[:-1]
    return [*tensors, *(step // vector if size > 1 else 0 for size, step in zip(sizes, steps, strict=True))]


def _launch(streams: list[Stream], form: Form) -> tuple[Tensor, ...]:
    first = streams[0]
    images, tokens = first.q.shape[0], sum(stream.q.shape[1] for stream in streams)
    joint = [None if x is None else x.new_empty((images, tokens, x.shape[2])) for x in first.parts]
    heads = [0 if x is None else x.shape[2] // form.head_size for x in first.parts]
    tables = [stream.cos for stream in streams if stream.cos is not None]
    turned = tables[0].shape[-1] if tables else 0
    vector = vector_size(first.q, form.head_size, turned // 2 if form.rotation == "halves" else turned)
    tiles = choose_tiles(max(heads), form.head_size, vector)
    # Stand-ins have the dtype of what they stand for, since a program picks its pointers from either stream.
    unread = first.q.new_empty(1)
    no_parameter = next((p.new_empty(1) for p in first.parameters if p is not None), unread)
    no_table = tables[0].new_empty(1) if tables else unread

    def arguments(stream: Stream) -> list[Any]:
        parts = [(unread, 0, 0) if x is None else _strided(vector, x) for x in stream.parts]
        angles = [no_table, no_table, 0, 0, 0, 0]
        if stream.cos is not None and stream.sin is not None:
            angles = [*_strided(vector, stream.cos, stream.sin), 1]
        return [*parts[0], *parts[1], *parts[2], *aligned_or(no_parameter, *stream.parameters), *angles]

    each = [arguments(stream) for stream in streams]
    dispatch.launch(
        norm_rope_kernel, (images * tokens,), first.q.device,
        *each[0], *each[-1], *aligned_or(unread, *joint), first.q.shape[1], tokens, float(form.eps),
        Q_HEADS=heads[0], K_HEADS=heads[1], V_HEADS=heads[2], SIZE=form.head_size,
        NORM=form.norm, ACROSS=form.across_heads,
        WEIGHTED=first.q_weight is not None, BIASED=first.q_bias is not None,
        ROTATION=form.rotation, TURNED=turned, ANGLES_BY_HEAD=any(table.shape[2] > 1 for table in tables),
        BLOCK_HEADS=tiles.heads, BLOCK_CHANNELS=tiles.channels, VECTOR=vector, num_warps=tiles.warps,
    )  # fmt: skip
    return tuple(y for y in joint if y is not None)
