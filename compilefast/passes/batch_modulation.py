"""The products that depend on the timestep, but not on the latent, are joined into one value.

They are AdaLN's matrix-vector products, which read a quarter of FLUX's weights at every step. Where a loop's
timesteps are known, one reading serves many steps. It needs the whole graph, so it runs after the others.
"""

import math

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    Stage,
    arguments,
    aten,
    emit,
    emit_view,
    is_call,
    reshaped,
    shape,
    spec,
    stage,
)
from compilefast.graph.stages import tabled
from compilefast.torch_internals import OpOverload

# To find its row, a step waits for the GPU. Reading fewer bytes than these takes no longer than that.
FEWEST_BYTES = 2 * 2**30
_MOST_ROWS = 64  # of a product that is still bound by reading its weights


def batch_modulation(graph: Graph, timestep: Node) -> int:
    """Returns the number of products."""
    timely = {timestep}
    for node in graph.nodes:
        changing = [source for source in node.all_input_nodes if stage(source) is Stage.STEP]
        is_library_call = isinstance(node.target, OpOverload) and spec(node)
        if is_library_call and changing and timely.issuperset(changing):
            timely.add(node)
    products = [
        node
        for node in graph.nodes
        if node in timely and is_call(node, aten.linear.default) and math.prod(shape(node)[:-1]) <= _MOST_ROWS
    ]
    feeding = _feeding(products, timely)
    last = [node for node in products if node not in feeding and spec(node).dtype == spec(products[-1]).dtype]
    if sum(math.prod(shape(arguments(node)[1])) * spec(node).dtype.itemsize for node in last) < FEWEST_BYTES:
        return 0
    _join(last, graph)
    return len(last)


def _feeding(products: list[Node], timely: set[Node]) -> set[Node]:
    found: set[Node] = set()
    pending = [source for node in products for source in node.all_input_nodes]
    for node in pending:
        if node in timely and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _join(products: list[Node], graph: Graph) -> None:
    """The new nodes stand last. Splitting the graph puts each before its readers."""
    sizes = [math.prod(shape(node)) for node in products]
    readers = [list(node.users) for node in products]
    end = graph.output_node()
    end.meta["spec"] = spec(products[0])
    flat = [reshaped(end, node, (size,)) for node, size in zip(products, sizes, strict=True)]
    row = emit(end, tabled, emit(end, aten.cat.default, flat, shape=(sum(sizes),)), shape=(sum(sizes),))
    start = 0
    for node, size, users in zip(products, sizes, readers, strict=True):
        part = emit_view(end, aten.slice.Tensor, row, 0, start, start + size, shape=(size,))
        part = reshaped(end, part, shape(node))
        for user in users:
            user.replace_input_with(node, part)
        start += size
