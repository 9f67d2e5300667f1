"""How much memory the passes may spend on derived weights, which are kept for a whole denoising loop.

It goes to whoever asks first. So the passes run in the order of their gain per byte, and each takes its
best places first.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch.fx import Graph, Node

from compilefast.graph.nodes import aten, is_call, shape, spec


@dataclass
class Budget:
    limit: float  # bytes
    spent: int = 0
    refused: int = 0  # what the passes asked for in vain
    copies: int = 1  # of the graph, each with weights of its own: one block may stand for all that are alike
    unquantized: int = 0  # the layers that stay in 16 bits, for want of room for their e4m3 copies


def attach(budget: Budget, graph: Graph) -> None:
    """A graph without one keeps nothing between calls, so there is nothing to pay for."""
    vars(graph)["budget"] = budget


@contextmanager
def lent(graph: Graph, block: Graph, copies: int) -> Iterator[None]:
    """Let one of a graph's blocks spend its budget, if it has one."""
    budget: Budget = vars(graph).get("budget") or Budget(0)
    if keeps_weights(graph):
        attach(budget, block)
    budget.copies = copies
    try:
        yield
    finally:
        budget.copies = 1


def keeps_weights(graph: Graph) -> bool:
    return "budget" in vars(graph)


def can_afford(*sources: Node, growth: float = 1) -> bool:
    """Pay for a derived weight that is `growth` times as large as its `sources`, if the budget allows.

    It takes their place, so any that was itself derived for this one use is refunded.
    """
    budget: Budget | None = vars(sources[0].graph).get("budget")
    if budget is None:
        return True
    elements = sum(math.prod(shape(node)) * (growth - _is_derived_for_one_use(node)) for node in sources)
    cost = round(elements) * spec(sources[0]).dtype.itemsize * budget.copies
    if not _pay(budget, cost):
        sources[0].meta["refused"] = sources[0].meta.get("refused", 0) + cost // budget.copies
        return False
    return True


def can_afford_in_e4m3(weights: Sequence[Node]) -> bool:
    """Pay for these matrices' e4m3 copies and scales, if the budget allows.

    No 16-bit form of them is kept then, so what was paid for one, or asked for in vain, is struck off.
    """
    budget: Budget = vars(weights[0].graph)["budget"]
    if not _pay(budget, e4m3_cost(weights) * budget.copies):
        budget.unquantized += len(weights) * budget.copies
        return False
    budget.refused -= sum(weight.meta.pop("refused", 0) for weight in weights) * budget.copies
    return True


def pass_on_refusal(placeholder: Node, weight: Node) -> None:
    """What a block has asked for in vain is noted on the weight of each of its calls."""
    if refused := placeholder.meta.get("refused"):
        weight.meta["refused"] = weight.meta.get("refused", 0) + refused


def e4m3_cost(weights: Sequence[Node]) -> int:
    """Bytes, less those of the derived weights that the copies replace."""
    cost = 0
    for weight in weights:
        outputs, inputs = shape(weight)
        is_one_layers = len(weight.users) == 1 or all(is_call(user, *_VIEWS) for user in weight.users)
        replaced = spec(weight).dtype.itemsize if is_one_layers and not _is_stored(weight) else 0
        cost += outputs * (inputs * (1 - replaced) + _SCALE_BYTES)
    return cost


def refund(derived: Node) -> None:
    """For a derived weight that was paid for, and is not needed after all."""
    budget: Budget = vars(derived.graph)["budget"]
    budget.spent -= math.prod(shape(derived)) * spec(derived).dtype.itemsize * budget.copies


def _pay(budget: Budget, cost: int) -> bool:
    if budget.spent + cost > budget.limit:
        budget.refused += cost
        return False
    budget.spent += cost
    return True


def _is_stored(node: Node) -> bool:
    """Whether it is one of the module's own tensors, or a view of one."""
    while is_call(node, *_VIEWS):
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def _is_derived_for_one_use(node: Node) -> bool:
    return len(node.users) == 1 and not _is_stored(node)


_VIEWS = (aten.permute.default, aten.reshape.default, aten.slice.Tensor)
_SCALE_BYTES = 4
