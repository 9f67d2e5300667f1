"""How much memory the passes may spend on derived weights, which are kept for a whole denoising loop.

It goes to whoever asks first. So the passes run in the order of their gain per byte, and each takes its
best places first.
"""

import math
from dataclasses import dataclass

from torch.fx import Graph, Node

from compilefast.graph.nodes import aten, is_call, shape, spec


@dataclass
class Budget:
    limit: float  # bytes
    spent: int = 0
    refused: int = 0  # what the passes asked for in vain
    copies: int = 1  # of the graph, each with weights of its own: one block may stand for all that are alike


def attach(budget: Budget, graph: Graph) -> None:
    """A graph without one keeps nothing between calls, so there is nothing to pay for."""
    vars(graph)["budget"] = budget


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
    if budget.spent + cost > budget.limit:
        budget.refused += cost
        return False
    budget.spent += cost
    return True


def refund(derived: Node) -> None:
    """For a derived weight that was paid for, and is not needed after all."""
    budget: Budget = vars(derived.graph)["budget"]
    budget.spent -= math.prod(shape(derived)) * spec(derived).dtype.itemsize * budget.copies


def _is_stored(node: Node) -> bool:
    """Whether it is one of the module's own tensors, or a view of one."""
    while is_call(node, *_VIEWS):
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def _is_derived_for_one_use(node: Node) -> bool:
    return len(node.users) == 1 and not _is_stored(node)


_VIEWS = (aten.permute.default, aten.reshape.default, aten.slice.Tensor)
