"""The kernel of `norm_rope`. A program takes one token of the joint sequence: its Q, then K, then V.

A token's heads are held in registers as a few pieces of [BLOCK_HEADS, BLOCK_CHANNELS]. A thread has the
same channels in each piece, so it reads their weights and angles once.
"""

from __future__ import annotations

from compilefast.ops.primitives import await_inputs
from compilefast.ops.toolchain import jit, tl


@jit
def _load_pieces(
    row: tl.tensor, head_stride: tl.tensor, head: tl.tensor, channel: tl.tensor, inside: tl.tensor,
    OTHER: tl.constexpr, HEADS: tl.constexpr, BY_HEAD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """In fp32. What all heads share is loaded once, but for a whole piece, to arrive in the same layout."""
    BLOCK_HEADS: tl.constexpr = head.shape[0]
    pieces = ()  # type: tuple[tl.tensor, ...]
    for first in tl.static_range(0, HEADS, BLOCK_HEADS):
        if BY_HEAD:
            addresses = row + (first + head) * head_stride + channel
            pieces += (tl.load(addresses, inside & (first + head < HEADS), OTHER).to(tl.float32),)
        elif first == 0:
            pieces += (tl.load(row + 0 * head + channel, inside, OTHER).to(tl.float32),)
        else:
            pieces += (pieces[0],)
    return pieces


@jit
def _means(pieces: tl.tuple, HEADS: tl.constexpr, SIZE: tl.constexpr, ACROSS: tl.constexpr) -> tl.tuple:
    """For each piece, the mean of each head, or that of all heads. Their padding must be zeros."""
    means = ()  # type: tuple[tl.tensor, ...]
    if ACROSS:
        total = pieces[0]
        for index in tl.static_range(1, len(pieces)):
            total += pieces[index]
        mean = tl.sum(tl.sum(total, 1), 0) / (HEADS * SIZE)
    for index in tl.static_range(len(pieces)):
        if not ACROSS:
            mean = tl.sum(pieces[index], 1, keep_dims=True) / SIZE
        means += (mean,)
    return means


@jit
def _normalized(
    values: tl.tuple, measured: tl.tuple, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor,
    head: tl.tensor, channel: tl.tensor, inside: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
    NORM: tl.constexpr, ACROSS: tl.constexpr, WEIGHTED: tl.constexpr, BIASED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`values`, which are those of `channel`, by the moments of the heads in `measured`."""
    if WEIGHTED:
        gains = _load_pieces(weight, SIZE, head, channel, inside, 0.0, HEADS, ACROSS)
    if BIASED:
        offsets = _load_pieces(bias, SIZE, head, channel, inside, 0.0, HEADS, ACROSS)
    if NORM == "layer":
        centres = _means(measured, HEADS, SIZE, ACROSS)
    squares = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(len(values)):
        deviation = measured[index]
        if NORM == "layer":
            is_real = (index * head.shape[0] + head < HEADS) & (tl.arange(0, channel.shape[1]) < SIZE)
            deviation = tl.where(is_real, deviation - centres[index], 0.0)
        squares += (deviation * deviation,)
    variances = _means(squares, HEADS, SIZE, ACROSS)
    normals = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(len(values)):
        normal = values[index]
        if NORM == "layer":
            normal -= centres[index]
        normal *= tl.rsqrt(variances[index] + eps)
        if WEIGHTED:
            normal *= gains[index]
        if BIASED:
            normal += offsets[index]
        normals += (normal,)
    return normals


@jit
def _even_and_odd(piece: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(piece, (piece.shape[0], piece.shape[1] // 2, 2)))


@jit
def _turn_neighbours(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, COMPLEX: tl.constexpr) -> tl.tensor:
    even, odd = _even_and_odd(x)
    even_cos, odd_cos = _even_and_odd(cos)
    even_sin, odd_sin = _even_and_odd(sin)
    if COMPLEX:
        odd_cos, even_sin = even_cos, odd_sin
    return tl.reshape(tl.join(even * even_cos - odd * even_sin, odd * odd_cos + even * odd_sin), x.shape)


@jit
def _write_token(
    x: tl.tensor, y: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor,
    cosines: tl.tuple, sines: tl.tuple, head: tl.tensor, channel: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, NORM: tl.constexpr, ACROSS: tl.constexpr,
    WEIGHTED: tl.constexpr, BIASED: tl.constexpr, ROTATION: tl.constexpr, TURNED: tl.constexpr,
) -> None:  # fmt: skip
    inside = channel < SIZE
    given = _load_pieces(x, SIZE, head, channel, inside, 0.0, HEADS, True)
    if ROTATION == "halves":  # A channel's partner is in another thread, and comes from the cache.
        across = (channel + TURNED // 2) % TURNED
        partners = _load_pieces(x, SIZE, head, across, inside, 0.0, HEADS, True)
    values = given
    if NORM is not None:
        values = _normalized(
            given,
            given,
            weight,
            bias,
            eps,
            head,
            channel,
            inside,
            HEADS,
            SIZE,
            NORM,
            ACROSS,
            WEIGHTED,
            BIASED,
        )
        if ROTATION == "halves":
            partners = _normalized(
                partners, given, weight, bias, eps, head, across, inside,
                HEADS, SIZE, NORM, ACROSS, WEIGHTED, BIASED,
            )  # fmt: skip
    for index in tl.static_range(len(values)):
        value = values[index]
        if ROTATION == "halves":
            partner = tl.where(channel < TURNED // 2, -partners[index], partners[index])
            value = value * cosines[index] + partner * sines[index]
        elif ROTATION is not None:
            value = _turn_neighbours(value, cosines[index], sines[index], ROTATION == "complex")
        place = index * head.shape[0] + head
        tl.store(y + place * SIZE + channel, value, inside & (place < HEADS))


@jit
def norm_rope_kernel(
    q: tl.tensor, q_image: tl.int64, q_token: tl.int64, k: tl.tensor, k_image: tl.int64, k_token: tl.int64,
    v: tl.tensor, v_image: tl.int64, v_token: tl.int64,
    q_weight: tl.tensor, k_weight: tl.tensor, q_bias: tl.tensor, k_bias: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, angle_image: tl.int64, angle_token: tl.int64, angle_head: tl.int64,
    turns: tl.int32,
    q2: tl.tensor, q2_image: tl.int64, q2_token: tl.int64, k2: tl.tensor, k2_image: tl.int64,
    k2_token: tl.int64, v2: tl.tensor, v2_image: tl.int64, v2_token: tl.int64,
    q2_weight: tl.tensor, k2_weight: tl.tensor, q2_bias: tl.tensor, k2_bias: tl.tensor,
    cos2: tl.tensor, sin2: tl.tensor, angle2_image: tl.int64, angle2_token: tl.int64, angle2_head: tl.int64,
    turns2: tl.int32,
    joint_q: tl.tensor, joint_k: tl.tensor, joint_v: tl.tensor,
    first_tokens: tl.int32, tokens: tl.int32, eps: tl.float32,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, V_HEADS: tl.constexpr, SIZE: tl.constexpr,
    NORM: tl.constexpr, ACROSS: tl.constexpr, WEIGHTED: tl.constexpr, BIASED: tl.constexpr,
    ROTATION: tl.constexpr, TURNED: tl.constexpr, ANGLES_BY_HEAD: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, VECTOR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Operands with a 2 are the second stream's. Those named `_image`, `_token` and `_head` are strides."""
    image, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    if token >= first_tokens:
        token -= first_tokens
        q, q_image, q_token, q_weight, q_bias = q2, q2_image, q2_token, q2_weight, q2_bias
        k, k_image, k_token, k_weight, k_bias = k2, k2_image, k2_token, k2_weight, k2_bias
        v, v_image, v_token = v2, v2_image, v2_token
        cos, sin, turns = cos2, sin2, turns2
        angle_image, angle_token, angle_head = angle2_image, angle2_token, angle2_head
    q += (image * q_image + token * q_token) * VECTOR
    k += (image * k_image + token * k_token) * VECTOR
    v += (image * v_image + token * v_token) * VECTOR
    place = tl.program_id(0).to(tl.int64) * SIZE
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_CHANNELS)[None, :]
    await_inputs(PDL)

    cosines, sines = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    if ROTATION is not None:  # What does not turn gets the angle 0.
        angles, stride = (image * angle_image + token * angle_token) * VECTOR, angle_head * VECTOR
        turned = (channel < TURNED) & (turns != 0)
        HEADS: tl.constexpr = Q_HEADS if Q_HEADS > K_HEADS else K_HEADS
        cosines = _load_pieces(cos + angles, stride, head, channel, turned, 1.0, HEADS, ANGLES_BY_HEAD)
        sines = _load_pieces(sin + angles, stride, head, channel, turned, 0.0, HEADS, ANGLES_BY_HEAD)
    _write_token(
        q, joint_q + place * Q_HEADS, q_weight, q_bias, eps, cosines, sines, head, channel,
        Q_HEADS, SIZE, NORM, ACROSS, WEIGHTED, BIASED, ROTATION, TURNED,
    )  # fmt: skip
    if K_HEADS > 0:
        _write_token(
            k, joint_k + place * K_HEADS, k_weight, k_bias, eps, cosines, sines, head, channel,
            K_HEADS, SIZE, NORM, ACROSS, WEIGHTED, BIASED, ROTATION, TURNED,
        )  # fmt: skip
    if V_HEADS > 0:
        _write_token(
            v, joint_v + place * V_HEADS, v, v, eps, cosines, sines, head, channel,
            V_HEADS, SIZE, None, False, False, False, None, 0,
        )  # fmt: skip
