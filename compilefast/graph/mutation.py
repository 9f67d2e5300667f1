"""In-place ops as pure functions, so that no pass or stage has to think about aliasing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from compilefast.graph.nodes import Spec, arguments, aten, named_arguments, shape


class ViewStep(NamedTuple):
    op: Any
    args: tuple[Any, ...]  # after the viewed tensor
    kwargs: dict[str, Any]
    part: int | None  # which result, for an op such as `chunk`
    spec: Spec


class Assignment(NamedTuple):
    """`base`, with `value` at these indices of one dimension."""

    base: Node
    dim: int  # not negative
    indices: range
    value: Node


@dataclass(slots=True)
class Memory:
    """One allocation of the recorded call. `node` is its content after the latest write."""

    node: Node
    strides: tuple[int, ...]
    offset: int
    writable: bool = True


def pure_variant(op: Any) -> Any:
    """The out-of-place op that passes would recognise, if there is one."""
    return {
        aten.add_.Tensor: aten.add.Tensor,
        aten.sub_.Tensor: aten.sub.Tensor,
        aten.mul_.Tensor: aten.mul.Tensor,
        aten.div_.Tensor: aten.div.Tensor,
        aten.relu_.default: aten.relu.default,
        aten.silu_.default: aten.silu.default,
    }.get(op)


def write_to_copy(op: Any, steps: tuple[ViewStep, ...], strides: tuple[int, ...]) -> Callable[..., Tensor]:
    """A function that copies an allocation and applies the in-place `op` to a view of the copy."""

    def updated(base: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # With the recorded strides, each step is a view again, exactly as it was then.
        view = copy = base.new_empty_strided(base.shape, strides).copy_(base)
        for step in steps:
            view = step.op(view, *step.args, **step.kwargs)
            view = view if step.part is None else view[step.part]
        op(view, *args, **kwargs)
        return copy

    vars(updated)["write"] = op, steps
    return updated


def as_assignment(node: Node) -> Assignment | None:
    """What `node` does, if it is a `write_to_copy` of a tensor into an equal slice of one dimension."""
    op, steps = getattr(node.target, "write", (None, ()))
    if op is not aten.copy_.default or any(step.op is not aten.slice.Tensor for step in steps):
        return None
    base, value = arguments(node)[:2]
    sizes = [shape(base), *(step.spec.shape for step in steps)]
    cuts = [step for step, before in zip(steps, sizes, strict=False) if step.spec.shape != before]
    if len(cuts) != 1 or not isinstance(value, Node) or shape(value) != sizes[-1]:
        return None
    _, dim, *bounds = named_arguments(aten.slice.Tensor, (base, *cuts[0].args), cuts[0].kwargs).values()
    return Assignment(base, dim % len(sizes[0]), range(sizes[0][dim])[slice(*bounds)], value)
