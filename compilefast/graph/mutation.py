"""In-place ops as pure functions, so that no pass or stage has to think about aliasing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from compilefast.graph.nodes import Spec, aten


class ViewStep(NamedTuple):
    op: Any
    args: tuple[Any, ...]  # after the viewed tensor
    kwargs: dict[str, Any]
    part: int | None  # which result, for an op such as `chunk`
    spec: Spec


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

    return updated
