"""stream + gate * branch is one op, with an RMSNorm of the branch before it and the norm that follows it.

The add does not go to the epilogue of the branch's GEMM. That would spare one of the five passes over the
tokens, but cuBLAS has no factor for each column, and it adds a bias or a residual, not both.
"""

from torch.fx import Graph, Node

from compilefast.graph.nodes import (
    arguments,
    aten,
    calls_to,
    emit,
    emit_pair,
    erase_dead_nodes,
    is_call,
    is_only_use,
    replace,
    shape,
    spec,
    stage,
)
from compilefast.ops.norm.modulated_norm import Norm, Residual, gated_residual, modulated_norm, residual_norm
from compilefast.passes.norm.matchers import as_norm
from compilefast.passes.norm.modulation import is_fusable, modulates, with_table
from compilefast.passes.views import after_casts, before_widening, cast_source, is_float


def fuse_gated_residual(graph: Graph) -> int:
    matches = 0
    # Backwards, so that a later add has let go of its casts of this one.
    for node in reversed(list(calls_to(graph, aten.add.Tensor))):
        if not node.users or not is_fusable(node) or not (found := _as_residual(node)):
            continue
        stream, residual = found
        total, is_plain = after_casts(node), residual == Residual(residual.branch)
        # In the place of the sum's first reader, the op comes after all its operands and before all readers.
        reader = min(total.users)
        if norm := _as_following_norm(reader, total, takes_layer_norm=not is_plain):
            normed, summed = emit_pair(reader, residual_norm, stream, spec(total).dtype, *residual, *norm)
            replace(reader, normed)
            if total.users:
                replace(total, summed)
        elif not is_plain:
            replace(total, emit(total, gated_residual, stream, spec(total).dtype, *residual))
        else:
            continue
        matches += 1
    erase_dead_nodes(graph)
    return matches


def _as_residual(total: Node) -> tuple[Node, Residual] | None:
    *terms, alpha = arguments(total)
    if alpha != 1 or not all(is_float(term) and shape(term) == shape(total) for term in terms):
        return None
    # A branch is computed from its stream, so it comes later.
    earlier, later = sorted(map(before_widening, terms))
    for stream, update in ((earlier, later), (later, earlier)):
        if stream is not update and (residual := _as_update(update, total)) != Residual(update):
            return stream, residual
    return earlier, Residual(later)


def _as_update(update: Node, total: Node) -> Residual:
    node = _inside(update, total)
    if is_call(node, aten.mul.Tensor) and node and all(map(is_float, node.args)):
        # Of two factors that are equally large, the gate is the one that was there first.
        gate, branch = sorted(arguments(node), key=lambda factor: (shape(factor) == shape(total), factor))
        if shape(branch) == shape(total) and modulates(gate, total):
            residual = _as_normed(before_widening(branch), total)
            return _with_gate(residual if residual.gate is None else Residual(branch), gate)
    return _as_normed(update, total)


def _as_normed(branch: Node, total: Node) -> Residual:
    """The branch with its RMSNorm, which may have taken the gate for a scale."""
    node = _inside(branch, total)
    if not node or not is_call(node, modulated_norm):
        return Residual(branch)
    x, _, *fields = arguments(node)
    norm = Norm(*fields)
    if norm.centred or norm.bias or norm.shift or norm.scale_offset:
        return Residual(branch)
    residual = Residual(x, norm.scale, norm.scale_table, branch_eps=norm.eps, branch_weight=norm.weight)
    return _with_gate(residual, norm.scale) if norm.scale and not norm.scale_table else residual


def _with_gate(residual: Residual, gate: Node) -> Residual:
    gate = before_widening(gate)
    tanh = is_only_use(gate, aten.tanh.default) and is_float(gate.args[0])
    gate, table = with_table(gate.all_input_nodes[0] if tanh else gate)
    return residual._replace(gate=gate, gate_table=table, tanh=tanh)


def _inside(node: Node, total: Node) -> Node | None:
    """`node` before its casts, if the op can take it over without repeating any work."""
    while len(node.users) == 1 and stage(node) is stage(total):
        if not (source := cast_source(node)):
            return node
        node = source
    return None


def _as_following_norm(reader: Node, total: Node, takes_layer_norm: bool) -> Norm | None:
    if reader.op != "call_function" or stage(reader) is not stage(total) or spec(reader) != spec(total):
        return None
    if is_call(reader, modulated_norm):
        norm = Norm(*arguments(reader)[2:])
    elif takes_layer_norm and is_call(reader, aten.layer_norm.default) and (found := as_norm(reader)):
        norm = Norm(True, found.eps, *arguments(reader)[2:4])
    else:
        return None
    return norm if reader.args[0] is total and not any(field is total for field in norm) else None
