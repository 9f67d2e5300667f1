"""norm(x) * (1 + scale) + shift is one op, for LayerNorm and RMSNorm, with their parameters and casts.

A norm that is modulated twice becomes two such ops, since reading x again costs less than writing the norm
and reading that twice. A LayerNorm that one library call does in full is left to `layer_norm`.
"""

from torch.fx import Graph, Node

from compilefast.graph.nodes import aten, calls_to, emit, erase_dead_nodes, replace, shape, spec
from compilefast.ops.norm.modulated_norm import Norm, modulated_norm
from compilefast.passes.norm.matchers import NORM_ANCHORS, FoundNorm, as_norm, other_operand
from compilefast.passes.norm.modulation import is_fusable, is_per_token, modulates, with_table, without_offset
from compilefast.passes.views import after_casts, only_reader


def fuse_modulated_norm(graph: Graph) -> int:
    matches = 0
    for anchor in calls_to(graph, *NORM_ANCHORS):
        if not (found := as_norm(anchor)) or not is_fusable(found.x):
            continue
        norm = Norm(found.centred, found.eps, found.weight, found.bias)
        is_one_call = found.centred and found.result is anchor and found.x is anchor.args[0]
        for reader in list(found.result.users):
            if modulation := _as_modulation(reader, found, norm):
                _fuse(found.x, *modulation)
                matches += 1
        if found.result.users and not is_one_call:
            _fuse(found.x, found.result, norm)
            matches += 1
    erase_dead_nodes(graph)  # the views of terms that turned out to be of no use
    return matches


def _fuse(x: Node, result: Node, norm: Norm) -> None:
    replace(result, emit(result, modulated_norm, x, spec(result).dtype, *norm))


def _as_modulation(product: Node, found: FoundNorm, norm: Norm) -> tuple[Node, Norm] | None:
    """The end of the scale and shift that begin with `product`, and the norm with them."""
    factor = other_operand(product, aten.mul.Tensor, found.result)
    if not product.users or not modulates(factor, found.x):
        return None
    scale, offset = without_offset(factor)
    if is_per_token(scale, found.x) and not offset and found.centred:
        return None
    scale, table = with_table(scale)
    result, norm = after_casts(product), norm._replace(scale=scale, scale_table=table, scale_offset=offset)
    total = only_reader(result)
    shift = other_operand(total, aten.add.Tensor, result)
    # Without the 1, a product and a term as large as it are a gate and a stream.
    if not total or not modulates(shift, found.x) or (shape(shift) == shape(total) and not offset):
        return result, norm
    shift, table = with_table(shift)
    return after_casts(total), norm._replace(shift=shift, shift_table=table)
