"""Attention over tokens that are split.

Over keys that every rank has, as a prompt's, each attends with its own queries. Otherwise the ranks either
trade tokens for heads and back (Ulysses, Jacobs et al., 2023), or fetch all keys and values.
Nothing is padded.
"""

from typing import Any, NamedTuple

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    permuted,
    replace,
    reshaped,
    same_dtype,
    shape,
    spec,
)
from compilefast.parallel.exchanges import AllKeys, ToHeads, ToTokens
from compilefast.parallel.follow import Follower, add, sliced
from compilefast.parallel.rules import Cut, broadcast_cut, local_shape
from compilefast.parallel.shares import Share, even_sizes, tidy
from compilefast.parallel.wire import Team
from compilefast.passes.attention.matchers import SWAP_HEADS_AND_TOKENS, as_slice

ATTENTION = aten.scaled_dot_product_attention.default
_HEADS, _TOKENS = 1, 2


class _Trade(NamedTuple):
    tokens: list[int]
    team: Team


def begin_at_attention(follower: Follower, node: Node) -> bool:
    """A split of tokens begins at any attention whose queries are still whole."""
    return split_attention(follower, node, by_heads=True, may_be_stale=False, begins=True)


def split_attention(
    follower: Follower, node: Node, by_heads: bool, may_be_stale: bool, begins: bool = False
) -> bool:
    q, k, v, mask, _, is_causal, *_ = arguments(node)
    shares, ranks = follower.shares, follower.team.size
    if any(len(shape(x)) != 4 for x in (q, k, v)) or mask in shares or is_causal:
        return False
    held = [shares[x] for x in (q, k, v) if x in shares]
    if any(share.dim != _TOKENS for share in held):
        return False
    if not held and not begins:
        return False
    if not held and shape(q)[_TOKENS] < ranks:
        follower.keep_whole(node)
        return True
    share = shares.get(q) or follower.natural_share(q, _TOKENS)
    is_own = shape(q)[_TOKENS] == shape(k)[_TOKENS] and follower.is_from_sample(k)
    is_alike = shape(q) == shape(k) == shape(v) and same_dtype(q, k, v)
    trades = by_heads and is_own and is_alike and shape(q)[_HEADS] >= ranks and all(share.sizes)
    if trades:
        keys, values = follower.take(k, share), follower.take(v, share)
        mask = mask and _mask_by_heads(follower, node, mask, share)
    else:
        keys, values = k, v
        mask = mask and _taken(follower, broadcast_cut(mask, shape(node), share))
        if is_own or k in shares or v in shares:
            of_keys = shares.get(k) or shares.get(v) or share
            keys, values = _all_keys(follower, node, of_keys, may_be_stale)
            mask = mask and _mask_by_keys(node, mask, of_keys, follower.team.rank)
    args = follower.take(q, share), keys, values, mask, *node.args[4:]
    sizes = local_shape(shape(node), share, follower.team.rank)
    local = add(node, ATTENTION, *args, like=node, sizes=sizes, kwargs=node.kwargs)
    if trades:
        local.meta["trade"] = _Trade(share.sizes, follower.team)
    follower.hold(node, share, local)
    return True


def trade_tokens_for_heads(graph: Graph) -> None:
    """It waits until the norms and RoPE are fused, since their pass finds them by their attention."""
    for node in calls_to(graph, ATTENTION):
        if "trade" not in node.meta:
            continue
        tokens, team = node.meta["trade"]
        batch, heads, own, size = shape(node)
        widths = [count * size for count in even_sizes(heads, team.size)]
        total, width = sum(tokens), widths[team.rank]
        rows = [_as_rows(node, x) for x in arguments(node)[:3]]
        there = ToHeads.of(spec(rows[0]), tokens, widths, team)
        packed = add(node, there, *rows, like=rows[0], sizes=(batch, total, 3 * width))
        qkv = [
            _as_heads(node, sliced(node, packed, 2, ((i * width, (i + 1) * width),)), size) for i in range(3)
        ]
        attended = add(
            node, ATTENTION, *qkv, *node.args[3:], like=node, sizes=shape(qkv[0]), kwargs=node.kwargs
        )
        back = ToTokens.of(spec(node), tokens, widths, team)
        result = add(node, back, _as_rows(node, attended), like=node, sizes=(batch, own, heads * size))
        replace(node, _as_heads(node, result, size))


def send_packed_keys(graph: Graph) -> None:
    """Keys and values that the passes have made neighbours in one product are one part, for one copy."""
    for node in [node for node in graph.nodes if isinstance(node.target, AllKeys)]:
        k, v = map(as_slice, arguments(node))
        if k and v and k.dim == 2 and (k.whole, k.dim, k.stop) == (v.whole, v.dim, v.start):
            node.args = (sliced(node, k.whole, 2, ((k.start, v.stop),)),)


def _all_keys(follower: Follower, node: Node, share: Share, may_be_stale: bool) -> tuple[Node, Node]:
    """Keys and values travel together."""
    k, v = arguments(node)[1:3]
    if not same_dtype(k, v):
        raise follower.refusal(node)
    rows = [_as_rows(node, follower.take(x, share)) for x in (k, v)]
    (batch, _, middle), end = shape(rows[0]), sum(shape(x)[2] for x in rows)
    result = spec(k)._replace(shape=(batch, shape(k)[_TOKENS], end))
    exchange = AllKeys.of(result, share.sizes, follower.team, may_be_stale)
    both = add(node, exchange, *rows, like=k, sizes=result.shape)
    keys, values = (sliced(node, both, 2, (span,)) for span in ((0, middle), (middle, end)))
    return _as_heads(node, keys, shape(k)[3]), _as_heads(node, values, shape(v)[3])


def _mask_by_keys(before: Node, mask: Node, share: Share, rank: int) -> Node:
    """With the keys in the order in which `AllKeys` leaves them."""
    if shape(mask)[-1:] in ((), (1,)):
        return mask
    order = tidy(sum((share.spans[rank], *share.spans[:rank], *share.spans[rank + 1 :]), ()))
    return sliced(before, mask, len(shape(mask)) - 1, order)


def _mask_by_heads(follower: Follower, node: Node, mask: Node, share: Share) -> Node:
    """For this rank's heads, with the tokens in the order of their ranks."""
    heads = Share.even(_HEADS, shape(node)[_HEADS], follower.team.size)
    mask, order = _taken(follower, broadcast_cut(mask, shape(node), heads)), tidy(sum(share.spans, ()))
    for dim in range(len(shape(mask)))[-2:]:
        mask = sliced(node, mask, dim, order) if shape(mask)[dim] > 1 else mask
    return mask


def _taken(follower: Follower, operand: Any) -> Node:
    return follower.take(operand.node, operand.share) if isinstance(operand, Cut) else operand


def _as_rows(before: Node, x: Node) -> Node:
    batch, heads, tokens, size = shape(x)
    return reshaped(before, permuted(before, x, SWAP_HEADS_AND_TOKENS), (batch, tokens, heads * size))


def _as_heads(before: Node, x: Node, size: int) -> Node:
    batch, tokens, width = shape(x)
    return permuted(before, reshaped(before, x, (batch, tokens, width // size, size)), SWAP_HEADS_AND_TOKENS)
