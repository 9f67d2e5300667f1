"""A layer that holds its own weights is called on a share, as it was on the whole.

One that may mix the dimension, as a GroupNorm does rows, is called on the whole.
None is cut from behind, as other ops are, since each has to be called once, and in its turn.
"""

import operator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from compilefast.graph.holes import Hole
from compilefast.graph.nodes import shape
from compilefast.parallel.follow import Follower, add
from compilefast.parallel.rules import local_shape
from compilefast.parallel.shares import Share


def layer_on_share(follower: Follower, node: Node) -> bool:
    hole: Any = node.target
    x, *others = node.all_input_nodes
    share = follower.shares.get(x)
    kept_apart = range(len(shape(x)))[: hole.mixing.first_dim]
    if any(other in follower.shares for other in others) or (share and share.dim not in kept_apart):
        follower.keep_whole(node)
    elif share:
        sizes = local_shape(hole.result.shape, share, follower.team.rank)
        hold_result(follower, node, share, call_layer(node, follower.take(x, share), sizes))
    return True


def call_layer(node: Node, x: Node, sizes: list[int]) -> Node:
    """The result, of those sizes, that the layer of `node` gives for `x`."""
    assert isinstance(node.target, Hole)
    hole = replace(node.target, result=node.target.result._replace(shape=tuple(sizes)))
    call = add(node, hole, x, *node.args[1:], like=node, sizes=sizes, kwargs=node.kwargs)
    result = add(node, operator.getitem, call, 0, like=node, sizes=sizes)
    result.meta["spec"] = hole.result
    return result


def hold_result(follower: Follower, node: Node, share: Share, local: Node) -> None:
    follower.replaced_layers.add(node)
    for result in node.users:  # there may be none
        follower.hold(result, share, local)
