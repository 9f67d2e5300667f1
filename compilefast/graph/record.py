"""Run a function once, for real, and write down the ops that it dispatches."""

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from compilefast.errors import Unsupported
from compilefast.graph.mutation import Memory, ViewStep, pure_variant, write_to_copy
from compilefast.graph.nodes import Spec, Stage, aten, erase_dead_nodes, latest_input_stage, spec, stage
from compilefast.graph.support import RefuseHostReads, check_op, reads_values
from compilefast.torch_internals import (
    DispatchMode,
    QuickGraph,
    TreeSpec,
    schema_of,
    shares_storage,
    tree_flatten,
    tree_unflatten,
)

PLAIN_VALUES = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
# A larger tensor made from nothing is scratch space, and not worth keeping between calls.
_LARGEST_CONSTANT = 2**20


@dataclass(frozen=True)
class Result:
    """How to build the function's return value from the graph's outputs."""

    tree: TreeSpec
    leaves: list[Any]  # None where a tensor goes
    positions: dict[int, int]  # leaf: output
    specs: list[Spec]
    strides: list[tuple[int, ...]]

    def build(self, outputs: Sequence[Tensor]) -> Any:
        leaves = list(self.leaves)
        for leaf, output in self.positions.items():
            leaves[leaf] = outputs[output]
        return tree_unflatten(leaves, self.tree)


@dataclass(frozen=True)
class Recording:
    """The graph takes weights, inputs and literals, and returns the result's tensors, then the new
    values of the inputs that the function wrote to."""

    graph: Graph
    literals: list[Tensor]
    result: Result
    written_inputs: list[int]


def record(function: Callable[..., Any], weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> Recording:
    """Record `function(*inputs)`. It leaves weights, inputs and random state as they were."""
    recorder = _Recorder()
    with torch.inference_mode():
        # Copies tell apart a tensor that is passed twice, and take any writes.
        copies = [tensor.clone() for tensor in inputs]
        for weight in weights:
            recorder.add_placeholder(weight, Stage.WEIGHTS).memory.writable = False
        input_memories = [recorder.add_placeholder(copy, Stage.STEP).memory for copy in copies]
        returned = torch.compiler.disable(recorder.run)(function, copies)

    result, outputs = _describe_result(recorder, returned, [*weights, *copies])
    written = [index for index, memory in enumerate(input_memories) if memory.node.op != "placeholder"]
    recorder.graph.output([*outputs, *(input_memories[index].node for index in written)])
    erase_dead_nodes(recorder.graph)
    return Recording(recorder.graph, recorder.literals, result, written)


def _describe_result(recorder: "_Recorder", returned: Any, given: list[Tensor]) -> tuple[Result, list[Node]]:
    leaves, tree = tree_flatten(returned)
    tensors = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *PLAIN_VALUES)):
            raise Unsupported(f"the result holds a {type(leaf).__name__}")
    # Outputs are copied out one by one, which would cut such a tie.
    memories = {id(recorder.find(tensor).memory) for tensor in tensors}
    if len(memories) < len(tensors) or any(id(recorder.find(t).memory) in memories for t in given):
        raise Unsupported("an output is a view of an input, a weight or another output")
    order = {id(tensor): index for index, tensor in enumerate(tensors)}
    result = Result(
        tree,
        leaves=[None if isinstance(leaf, Tensor) else leaf for leaf in leaves],
        positions={index: order[id(leaf)] for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)},
        specs=[Spec.of(tensor) for tensor in tensors],
        strides=[torch.empty_like(tensor, device="meta").stride() for tensor in tensors],
    )
    return result, [recorder.node_of(tensor) for tensor in tensors]


@dataclass(slots=True)
class _Tracked:
    """A live tensor: a view, by `steps`, of `memory`. `node` holds while that has `content`."""

    reference: weakref.ref[Tensor]
    node: Node
    memory: Memory
    steps: tuple[ViewStep, ...]
    content: Node


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = QuickGraph()
        self.literals: list[Tensor] = []
        self._tracked: dict[int, _Tracked] = {}

    def run(self, function: Callable[..., Any], inputs: list[Tensor]) -> Any:
        with RefuseHostReads(), self:
            return function(*inputs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:
            self.literals.append(args[0].clone())
            self.add_placeholder(args[0], Stage.CONSTANT)
            return args[0]
        if op is aten.detach_.default:  # `torch.tensor` ends with it
            return args[0]
        check_op(op, args, kwargs)
        tensors: list[Tensor] = []
        node_args = tuple(self._as_nodes(args, tensors))
        node_kwargs = {name: self._as_nodes(value, tensors) for name, value in kwargs.items()}
        if schema_of(op).written:
            self._record_write(op, args[0], node_args, node_kwargs, tensors)
            return op(*args, **kwargs)

        result = None if reads_values(op) else op(*args, **kwargs)
        if isinstance(result, Tensor):
            if id(result) not in map(id, tensors):  # else a no-op, such as eval-mode dropout
                node = self._call(op, node_args, node_kwargs, Spec.of(result))
                self._track_result(result, node, tensors, (op, args[1:], kwargs, None))
        elif isinstance(result, list | tuple) and all(isinstance(item, Tensor | None) for item in result):
            whole = self._call(op, node_args, node_kwargs, None)
            for index, item in enumerate(result):
                if item is not None and not any(item is tensor for tensor in tensors):
                    node = self._call(operator.getitem, (whole, index), {}, Spec.of(item))
                    self._track_result(item, node, tensors, (op, args[1:], kwargs, index))
        elif all(self._is_constant(tensor) for tensor in tensors):
            return op(*args, **kwargs)
        else:
            raise Unsupported(f"a tensor is read on the host ({schema_of(op).name})")
        return result

    def add_placeholder(self, tensor: Tensor, depends_on: Stage) -> _Tracked:
        node = self.graph.placeholder(depends_on.name.lower())
        node.meta.update(spec=Spec.of(tensor), stage=depends_on)
        return self._track(tensor, node, Memory(node, tensor.stride()), ())

    def find(self, tensor: Tensor) -> _Tracked:
        tracked = self._tracked.get(id(tensor))
        if tracked is None or tracked.reference() is not tensor:
            raise Unsupported("a tensor that is neither an argument nor a weight")
        return tracked

    def node_of(self, tensor: Tensor) -> Node:
        tracked = self.find(tensor)
        if tracked.content is not tracked.memory.node:  # written to since: take the view again
            node = tracked.content = tracked.memory.node
            for op, args, kwargs, index, viewed in tracked.steps:
                node = self._call(op, (node, *args), kwargs, viewed if index is None else None)
                if index is not None:
                    node = self._call(operator.getitem, (node, index), {}, viewed)
            tracked.node = node
        return tracked.node

    def _is_constant(self, tensor: Tensor) -> bool:
        return stage(self.node_of(tensor)) is Stage.CONSTANT

    def _as_nodes(self, value: Any, tensors: list[Tensor]) -> Any:
        if isinstance(value, (list, tuple)):
            return [item if type(item) in PLAIN_VALUES else self._as_nodes(item, tensors) for item in value]
        if isinstance(value, Tensor):
            tensors.append(value)
            return self.node_of(value)
        return value

    def _call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Spec | None) -> Node:
        if result is not None:
            op, args = _canonical(op, args, result)
        node = self.graph.create_node("call_function", op, args, kwargs)
        found = latest_input_stage(node)
        if found is Stage.CONSTANT and result and math.prod(result.shape) > _LARGEST_CONSTANT:
            found = found if node.all_input_nodes else Stage.STEP
        node.meta.update(spec=result, stage=found)
        return node

    def _track(self, tensor: Tensor, node: Node, memory: Memory, steps: tuple[ViewStep, ...]) -> _Tracked:
        tracked = self._tracked[id(tensor)] = _Tracked(weakref.ref(tensor), node, memory, steps, memory.node)
        return tracked

    def _track_result(self, result: Tensor, node: Node, tensors: list[Tensor], call: tuple[Any, ...]) -> None:
        bases = [tensor for tensor in tensors if shares_storage(tensor, result)]
        if not bases:
            self._track(result, node, Memory(node, result.stride()), ())
            return
        viewed = self.find(bases[0])
        if len(tensors) > 1:  # as `view_as`: a view that cannot be taken again from its base alone
            viewed.memory.writable = False
        self._track(result, node, viewed.memory, (*viewed.steps, ViewStep._make((*call, spec(node)))))

    def _record_write(
        self, op: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> None:
        if not isinstance(target, Tensor) or not self.find(target).memory.writable:
            raise Unsupported(f"a weight or a shared tensor is written to ({schema_of(op).name})")
        tracked = self.find(target)
        memory = tracked.memory
        pure = pure_variant(op) if not tracked.steps and len({t.dtype for t in tensors}) == 1 else None
        function = pure or write_to_copy(op, tracked.steps, memory.strides)
        memory.node = self._call(function, (memory.node, *args[1:]), kwargs, spec(memory.node))


def _canonical(op: Any, args: tuple[Any, ...], result: Spec) -> tuple[Any, tuple[Any, ...]]:
    """One spelling for each kind of view, and one that holds in any layout, as `view` does not."""
    if op in _RESHAPES:
        return aten.reshape.default, (args[0], list(result.shape))
    rank = len(result.shape)
    if op is aten.permute.default:
        return op, (args[0], [dim % rank for dim in args[1]])
    if op is aten.transpose.int and rank:
        order = list(range(rank))
        order[args[1]], order[args[2]] = order[args[2]], order[args[1]]
        return aten.permute.default, (args[0], order)
    return op, args


_RESHAPES = frozenset(
    (
        aten.view.default,
        aten.view_as.default,
        aten._unsafe_view.default,
        aten.reshape.default,
        aten.flatten.using_ints,
        aten.unsqueeze.default,
    )
)
