"""Have a graph's kernels compiled before it runs."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from compilefast.graph.nodes import Spec, is_static, spec
from compilefast.ops.dispatch import allows_hopper_kernels
from compilefast.ops.precompile import compile_kernels, is_kernel_op
from compilefast.runtime.buffers import allocate

_prepared: set[Hashable] = set()


def prepare_kernels(graph: Graph) -> None:
    """An op asks for the variants of all sizes at once, so at a new size it need not be asked again.

    If it then launches another after all, that launch compiles it.
    """
    kinds = {node: _kind(node) for node in graph.nodes if is_kernel_op(node.target)}
    if new := [node for node, kind in kinds.items() if kind not in _prepared]:
        compile_kernels(kernel_calls(new), again=kernel_calls(new))
        _prepared.update(kinds.values())


def kernel_calls(nodes: Iterable[Node]) -> Iterator[Callable[[], Any]]:
    """One call, on empty tensors, for each kind and shape of fused op among these."""
    fused: Iterator[Any] = (node for node in nodes if is_kernel_op(node.target))
    for op, *args in dict.fromkeys((node.target, *map_arg(node.args, spec)) for node in fused):
        tensors = (allocate(arg, torch.contiguous_format) if isinstance(arg, Spec) else arg for arg in args)
        yield functools.partial(op, *tensors)


def _kind(node: Any) -> Hashable:
    return node.target, allows_hopper_kernels(), map_arg(node.args, _without_sizes)


def _without_sizes(operand: Node) -> Any:
    """Channels are last."""
    found = spec(operand)
    return (
        found
        if found is None or is_static(operand)
        else (len(found.shape), *found._replace(shape=found.shape[-1:]))
    )
