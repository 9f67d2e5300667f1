"""Name a value by how it is made, so that one program can use the weights that another has derived."""

import hashlib
import secrets
import types
from collections.abc import Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from compilefast.graph.nodes import Stage, stage
from compilefast.torch_internals import OpOverload


def recipes_of(nodes: Sequence[Node], weights: Sequence[Node]) -> list[bytes]:
    """Equal in two graphs only for the same calls on the same weights."""
    known = {node: b"weight %d" % index for index, node in enumerate(weights)}

    def recipe(node: Node) -> bytes:
        if node not in known:
            if node.op == "call_function" and stage(node) <= Stage.WEIGHTS and _is_stateless(node.target):
                call = id(node.target), map_arg((node.args, node.kwargs), recipe)
                known[node] = hashlib.blake2b(repr(call).encode(), digest_size=16).digest()
            else:
                known[node] = secrets.token_bytes(16)
        return known[node]

    return list(map(recipe, nodes))


def _is_stateless(target: Any) -> bool:
    """Such a function lives as long as the process, so its address is its name."""
    is_plain_function = isinstance(target, types.FunctionType) and "<" not in target.__qualname__
    return is_plain_function or isinstance(target, OpOverload | types.BuiltinFunctionType)
