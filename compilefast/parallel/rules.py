"""share(op(x, y)) = op(share(x), y), for the ops that do not mix the dimension that is split.

A rule is given a node and a share of its result. It returns the call that makes that share, in which a `Cut`
stands for a share of an operand; or None, if the op mixes that dimension.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from compilefast.graph.mutation import write_to_copy
from compilefast.graph.nodes import arguments, aten, named_arguments, op_name, shape, spec
from compilefast.parallel.shares import Share
from compilefast.passes.views import as_piece
from compilefast.torch_internals import OpOverload


@dataclass(frozen=True)
class Cut:
    node: Node
    share: Share


class Local(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def cuts(self) -> list[Cut]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Cut)]

    @property
    def leaves(self) -> list[Any]:
        found: list[Any] = []
        map_aggregate((self.args, self.kwargs), found.append)
        return found


Rule = Callable[[Node, Share, list[int]], Local | None]  # the last is the shape of this rank's result


def sizes_of(node: Node) -> tuple[int, ...]:
    """For a call with several results, those of one of them."""
    return shape(node if spec(node) else next(iter(node.users)))


def local_shape(sizes: Sequence[int], share: Share, rank: int) -> list[int]:
    return [*sizes[: share.dim], share.sizes[rank], *sizes[share.dim + 1 :]]


def local_call(node: Node, share: Share, rank: int) -> Local | None:
    rule = _rule_for(node) if node.op == "call_function" else None
    return rule(node, share, local_shape(sizes_of(node), share, rank)) if rule else None


def broadcast_cut(operand: Node, sizes: Sequence[int], share: Share) -> Cut | Node:
    """What an operand that is broadcast to `sizes` gives to a share of those."""
    dim = share.dim - len(sizes) + len(shape(operand))
    return Cut(operand, share.on(dim)) if dim >= 0 and shape(operand)[dim] == sizes[share.dim] else operand


def _rule_for(node: Node) -> Rule | None:
    if hasattr(node.target, "write"):
        return _write
    if node.target is operator.getitem:
        return _piece
    if not isinstance(node.target, OpOverload):
        return None
    return _RULES.get(op_name(node)) or (_pointwise if torch.Tag.pointwise in node.target.tags else None)


def _first(node: Node, share: Share) -> Local:
    """The same call on a share of its first operand."""
    x: Any = node.args[0]
    return Local(node.target, (Cut(x, share), *node.args[1:]), node.kwargs)


def _pointwise(node: Node, share: Share, _: list[int]) -> Local:
    cut: Any = map_arg((node.args, node.kwargs), lambda x: broadcast_cut(x, shape(node), share))  # type: ignore[arg-type, return-value]
    return Local(node.target, *cut)


def _type_as(node: Node, share: Share, _: list[int]) -> Local:
    x = arguments(node)[0]
    return Local(aten.to.device, (Cut(x, share), spec(node).device, spec(node).dtype), {})


def _reshape(node: Node, share: Share, sizes: list[int]) -> Local | None:
    """Two dimensions that have as many elements before them are cut at the same fractions."""
    x, before = arguments(node)[0], math.prod(shape(node)[: share.dim])
    for dim, size in enumerate(shape(x)):
        if size > 1 and math.prod(shape(x)[:dim]) == before:
            source = share.on(dim).scaled(shape(node)[share.dim], size)
            return Local(aten.reshape.default, (Cut(x, source), sizes), {}) if source else None
    return None


def _permute(node: Node, share: Share, _: list[int]) -> Local | None:
    return _first(node, share.on(arguments(node)[1][share.dim]))


def _expand(node: Node, share: Share, sizes: list[int]) -> Local:
    return Local(aten.expand.default, (broadcast_cut(arguments(node)[0], shape(node), share), sizes), {})


def _repeat(node: Node, share: Share, _: list[int]) -> Local | None:
    x, repeats = arguments(node)
    dim = share.dim - len(repeats) + len(shape(x))
    return _first(node, share.on(dim)) if dim >= 0 and repeats[share.dim] == 1 else None


def _repeat_interleave(node: Node, share: Share, _: list[int]) -> Local | None:
    if node.target is not aten.repeat_interleave.self_int or arguments(node)[2] is None:
        return None
    x, repeats, dim, _ = arguments(node)
    source = share.scaled(shape(node)[share.dim], shape(x)[share.dim])
    return Local(node.target, (Cut(x, source), repeats, dim), {}) if source else None


def _piece(node: Node, share: Share, _: list[int]) -> Local | None:
    """A slice, a selection, or one result of a split."""
    if not (piece := as_piece(node)):
        is_across = node.target is aten.slice.Tensor and arguments(node)[1] % len(shape(node)) != share.dim
        return _first(node, share) if is_across else None
    if len(shape(piece.whole)) == len(shape(node)) and piece.dim == share.dim:
        return Local(aten.alias.default, (Cut(piece.whole, share.shifted(piece.start)),), {})
    is_behind = node.target is aten.select.int and share.dim >= piece.dim
    return _first(node, share.on(share.dim + is_behind))


def _split(node: Node, share: Share, _: list[int]) -> Local | None:
    x, *_, dim = arguments(node)
    if node.target is aten.unbind.int:
        return _first(node, share.on(share.dim + (share.dim >= dim % len(shape(x)))))
    return _first(node, share) if dim % len(shape(x)) != share.dim else None


def _cat(node: Node, share: Share, _: list[int]) -> Local | None:
    parts, dim = arguments(node)
    if any(len(shape(part)) != len(shape(node)) for part in parts):
        return None
    cuts, start = [], 0
    for part in parts:
        stop = start + shape(part)[dim]
        cuts.append(Cut(part, share.within(start, stop) if dim % len(shape(node)) == share.dim else share))
        start = stop
    return Local(node.target, (cuts, *node.args[1:]), node.kwargs)


def _stack(node: Node, share: Share, _: list[int]) -> Local | None:
    parts, dim = arguments(node)[:2]
    if op_name(node) == "pad_sequence":  # of equal lengths, it stacks them
        dim = 0 if dim else 1
    dim %= len(shape(node))
    if dim == share.dim or len(set(map(shape, parts))) > 1:
        return None
    cuts = [Cut(part, share.on(share.dim - (share.dim > dim))) for part in parts]
    return Local(node.target, (cuts, *node.args[1:]), node.kwargs)


def _keeping(count: Callable[[Node], int]) -> Rule:
    """For an op that treats the first `count` dimensions of its first operand as a batch."""
    return lambda node, share, _: _first(node, share) if share.dim < count(node) else None


def _along(node: Node, share: Share, _: list[int]) -> Local | None:
    """A reduction, or another op that mixes the dimensions that it names."""
    named = named_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
    x, dims = arguments(node)[0], named.get("dim", named.get("dims"))
    if dims is None or dims == [] or not spec(node):
        return None
    mixed = {dim % len(shape(x)) for dim in ([dims] if isinstance(dims, int) else dims)}
    left = [dim for dim in range(len(shape(x))) if dim not in mixed or len(shape(x)) == len(shape(node))]
    return None if left[share.dim] in mixed else _first(node, share.on(left[share.dim]))


def _attention(node: Node, share: Share, sizes: list[int]) -> Local | None:
    return _pointwise(node, share, sizes) if share.dim == 0 and len(sizes) > 2 else None


def _matmul(node: Node, share: Share, sizes: list[int]) -> Local | None:
    if any(len(shape(x)) < 2 for x in node.all_input_nodes) or share.dim >= len(sizes) - 2:
        return None
    return _pointwise(node, share, sizes)


def _einsum(node: Node, share: Share, _: list[int]) -> Local | None:
    equation, operands = arguments(node)[:2]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or "." in equation:
        return None
    letter, cuts = output[share.dim], []
    for x, letters in zip(operands, inputs.split(","), strict=True):
        if letters.count(letter) > 1:
            return None
        has_it = letter in letters and shape(x)[letters.index(letter)] == shape(node)[share.dim]
        cuts.append(Cut(x, share.on(letters.index(letter))) if has_it else x)
    return Local(node.target, (equation, cuts), node.kwargs)


def _write(node: Node, share: Share, sizes: list[int]) -> Local | None:
    """An op in place, on slices of other dimensions."""
    op, steps = vars(node.target)["write"]
    if op is not aten.copy_.default and torch.Tag.pointwise not in op.tags:
        return None
    dim, local_steps = share.dim, []
    for step in steps:
        if step.op is not aten.slice.Tensor or step.spec.shape[dim] != shape(node)[dim]:
            return None
        viewed = (*step.spec.shape[:dim], sizes[dim], *step.spec.shape[dim + 1 :])
        local_steps.append(step._replace(spec=step.spec._replace(shape=viewed)))
    written = steps[-1].spec.shape if steps else shape(node)
    values: Any = map_arg(node.args[1:], lambda x: broadcast_cut(x, written, share))  # type: ignore[arg-type, return-value]
    target = write_to_copy(op, tuple(local_steps), torch.empty(sizes, device="meta").stride())
    return Local(target, (Cut(arguments(node)[0], share), *values), node.kwargs)


_NAMES: tuple[tuple[Rule, str], ...] = (
    (_pointwise, "to _to_copy alias clone contiguous detach dropout resolve_conj real where masked_fill"),
    (_pointwise, "empty_like zeros_like ones_like full_like gelu silu mish leaky_relu rsub __and__ __or__"),
    (_type_as, "type_as"),
    (_reshape, "reshape unflatten squeeze"),
    (_permute, "permute"),
    (_expand, "expand broadcast_to"),
    (_repeat, "repeat"),
    (_repeat_interleave, "repeat_interleave"),
    (_piece, "slice select"),
    (_split, "chunk split split_with_sizes unbind"),
    (_cat, "cat concat concatenate"),
    (_stack, "stack pad_sequence"),
    (_along, "mean sum amax amin var std linalg_vector_norm softmax log_softmax cumsum flip"),
    (_along, "fft_fftn fft_ifftn fft_fftshift fft_ifftshift"),
    (_attention, "scaled_dot_product_attention"),
    (_matmul, "matmul bmm baddbmm"),
    (_einsum, "einsum"),
    (_keeping(lambda node: len(shape(arguments(node)[0])) - 1), "linear"),
    (_keeping(lambda node: min(len(shape(node)), len(shape(arguments(node)[0])))), "view_as_real"),
    (_keeping(lambda node: len(shape(node))), "view_as_complex"),
    (_keeping(lambda node: len(shape(node)) - len(arguments(node)[1])), "layer_norm rms_norm"),
    (_keeping(lambda node: len(shape(node)) - len(arguments(node)[1]) // 2), "pad constant_pad_nd"),
    (
        _keeping(lambda node: len(shape(node)) == len(shape(arguments(node)[1]))),
        "conv1d conv2d conv3d conv_transpose2d",
    ),
    (
        _keeping(lambda _: 1),
        "group_norm avg_pool2d upsample_nearest2d upsample_nearest3d upsample_bilinear2d",
    ),
)
_RULES = {name: rule for rule, names in _NAMES for name in names.split()}
