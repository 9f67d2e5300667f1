"""s * conv(x, W, b) = conv(x, s * W, s * b), where s is one number that lasts for many steps.

That is ControlNet's scale, on each of its outputs.
"""

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    Stage,
    arguments,
    aten,
    calls_to,
    emit,
    is_only_use,
    is_static,
    replace,
    shape,
    spec,
    stage,
)


def fold_scale(graph: Graph) -> int:
    matches = 0
    for node in calls_to(graph, aten.mul.Tensor):
        product, scale = arguments(node)
        if not is_only_use(product, aten.conv2d.default) or not _is_lasting_number(scale):
            continue
        x, weight, bias, *geometry = arguments(product)
        if stage(product) is Stage.STEP and is_static(weight, bias) and spec(weight)[1:] == spec(node)[1:]:
            scaled = (w and emit(node, aten.mul.Tensor, w, scale, shape=shape(w)) for w in (weight, bias))
            replace(node, emit(node, aten.conv2d.default, x, *scaled, *geometry))
            matches += 1
    return matches


def _is_lasting_number(scale: object) -> bool:
    return isinstance(scale, Node) and shape(scale) == () and stage(scale) is Stage.CONDITIONING
