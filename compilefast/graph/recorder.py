"""Write down the ops that a function dispatches.

It never stops the function, whose `with` blocks and `try` clauses are not ours. At the first op that a
replay could not stand for, it notes the reason, and lets the rest run without effects.
"""

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compilefast.errors import Unsupported
from compilefast.graph.errands import as_errand
from compilefast.graph.layouts import run_for_recording
from compilefast.graph.mutation import Memory, ViewStep, pure_variant, write_to_copy
from compilefast.graph.nodes import Spec, Stage, aten, latest_input_stage, spec, stage
from compilefast.graph.support import HostReads, reads_values, run_without_effects, why_refused
from compilefast.torch_internals import DispatchMode, QuickGraph, schema_of, shares_storage

_PLAIN_VALUES = frozenset((type(None), bool, int, float))
# A larger tensor made from nothing is scratch space, and not worth keeping between calls.
_LARGEST_CONSTANT = 2**20
# Each is repeated before every replay, and waits for the GPU.
_MOST_READS = 32
_LARGEST_READ = 4096

active_recorder: ContextVar["Recorder"] = ContextVar("active_recorder")


@dataclass(slots=True)
class _Tracked:
    """A live tensor: a view, by `steps`, of `memory`. `node` holds while that has `content`."""

    reference: weakref.ref[Tensor]
    node: Node
    memory: Memory
    steps: tuple[ViewStep, ...]
    content: Node


class Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = QuickGraph()
        self.literals: list[Tensor] = []
        self.outsiders: list[weakref.ref[Tensor]] = []  # literals that live on elsewhere, in a cache say
        # Each call that gave Python a value, with that value.
        self.reads: dict[tuple[Any, ...], tuple[Node, Any]] = {}
        self.refusal: str | None = None
        self._tracked: dict[int, _Tracked] = {}
        self.is_paused = False

    def run(self, function: Callable[..., Any], inputs: list[Tensor]) -> Any:
        token = active_recorder.set(self)
        try:
            with HostReads(self._note_host_read), self:
                return function(*inputs)
        finally:
            active_recorder.reset(token)

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def note_call(
        self,
        target: Any,
        args: Sequence[Any],
        results: list[Tensor],
        kwargs: dict[str, Any],
        is_writable: Sequence[bool],
    ) -> None:
        """Write down a call that was made during a pause. It returns new tensors."""
        try:
            named = {name: self._as_nodes(value, []) for name, value in kwargs.items()}
            call = self._call(target, tuple(self._as_nodes(args, [])), named, None)
        except Unsupported as refusal:
            self.refusal = self.refusal or str(refusal)
            return
        call.meta["is_learnt"] = True
        nodes = [self._call(operator.getitem, (call, n), {}, Spec.of(each)) for n, each in enumerate(results)]
        for result, node, writable in zip(results, nodes, is_writable, strict=True):
            self._track(result, node, _memory_of(result, node), ()).memory.writable = writable

    @as_errand
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return op(*args, **kwargs)
        if op is aten.detach_.default:  # `torch.tensor` ends with it
            return args[0]
        self.refusal = self.refusal or why_refused(op, args, kwargs)
        if self.refusal is None:
            try:
                return self._record(op, args, kwargs)
            except Unsupported as refusal:
                self.refusal = str(refusal)
        return run_without_effects(op, args, kwargs)

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            self.literals.append(args[0].clone())
            self.add_placeholder(args[0], Stage.CONSTANT)
            return args[0]
        tensors: list[Tensor] = []
        node_args = tuple(self._as_nodes(args, tensors))
        node_kwargs = {name: self._as_nodes(value, tensors) for name, value in kwargs.items()}
        if schema_of(op).written:
            self._record_write(op, args[0], node_args, node_kwargs, tensors)
            return op(*args, **kwargs)

        result = run_for_recording(op, args, kwargs, lambda: _is_unreadable(map(self.node_of, tensors)))
        if isinstance(result, Tensor) and not reads_values(op):
            if id(result) not in map(id, tensors):  # else a no-op, such as eval-mode dropout
                node = self._call(op, node_args, node_kwargs, Spec.of(result))
                self._track_result(result, node, tensors, (op, args[1:], kwargs, None))
        elif isinstance(result, list | tuple) and all(isinstance(item, Tensor | None) for item in result):
            whole = self._call(op, node_args, node_kwargs, None)
            for index, item in enumerate(result):
                if item is not None and not any(item is tensor for tensor in tensors):
                    node = self._call(operator.getitem, (whole, index), {}, Spec.of(item))
                    self._track_result(item, node, tensors, (op, args[1:], kwargs, index))
        else:
            self._record_read(schema_of(op).name, op, node_args, node_kwargs, result)
        return result

    def _note_host_read(self, name: str, tensor: Tensor | None) -> None:
        if self.is_paused:
            return
        try:
            if tensor is None or tensor.numel() > _LARGEST_READ:
                raise Unsupported(f"a tensor is read on the host ({name})")
            if self.refusal is None:
                self._record_read(name, Tensor.tolist, (self.node_of(tensor),), {}, tensor.tolist())
        except Unsupported as refusal:
            self.refusal = self.refusal or str(refusal)

    def _record_read(self, name: str, op: Any, args: tuple[Any, ...], kwargs: Any, value: Any) -> None:
        """A mask's length, say. The recording holds for as long as the read gives the same answer."""
        node = self._call(op, args, kwargs, None)
        if stage(node) is Stage.CONSTANT and not isinstance(value, Tensor):
            return
        self.reads.setdefault((op, repr(args), repr(kwargs)), (node, value))
        # What has been through a layer, or is no whole number, would hardly ever be the same again.
        if node.meta["is_learnt"] or not _is_whole(value) or len(self.reads) > _MOST_READS:
            raise Unsupported(f"a tensor is read on the host ({name})")

    @as_errand
    def add_placeholders(self, tensors: Sequence[Tensor], depends_on: Stage) -> None:
        for tensor in tensors:
            self.add_placeholder(tensor, depends_on)

    def add_placeholder(self, tensor: Tensor, depends_on: Stage) -> _Tracked:
        node = self.graph.placeholder(depends_on.name.lower())
        is_learnt = depends_on is Stage.WEIGHTS and tensor.is_floating_point()
        node.meta.update(spec=Spec.of(tensor), stage=depends_on, strides=tensor.stride(), is_learnt=is_learnt)
        tracked = self._track(tensor, node, _memory_of(tensor, node), ())
        tracked.memory.writable = depends_on is not Stage.WEIGHTS
        return tracked

    def find(self, tensor: Tensor) -> _Tracked:
        tracked = self._tracked.get(id(tensor))
        if tracked is not None and tracked.reference() is tensor:
            return tracked
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            raise Unsupported("a tensor that is neither an argument nor a weight")
        self.literals.append(tensor.detach())  # read where it lies, like a weight
        self.outsiders.append(weakref.ref(tensor))
        return self.add_placeholder(tensor, Stage.WEIGHTS)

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

    def _as_nodes(self, value: Any, tensors: list[Tensor]) -> Any:
        if isinstance(value, (list, tuple)):
            return [item if type(item) in _PLAIN_VALUES else self._as_nodes(item, tensors) for item in value]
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
        is_learnt = found > Stage.CONSTANT and any(
            source.meta["is_learnt"] for source in node.all_input_nodes
        )
        node.meta.update(spec=result, stage=found, is_learnt=is_learnt)
        return node

    def _track(self, tensor: Tensor, node: Node, memory: Memory, steps: tuple[ViewStep, ...]) -> _Tracked:
        tracked = self._tracked[id(tensor)] = _Tracked(weakref.ref(tensor), node, memory, steps, memory.node)
        return tracked

    def _track_result(self, result: Tensor, node: Node, tensors: list[Tensor], call: tuple[Any, ...]) -> None:
        bases = [tensor for tensor in tensors if shares_storage(tensor, result)]
        if not bases:
            self._track(result, node, _memory_of(result, node), ())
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


def _memory_of(tensor: Tensor, node: Node) -> Memory:
    return Memory(node, tensor.stride(), int(tensor.storage_offset()))


def _is_unreadable(operands: Iterable[Node]) -> bool:
    """A read of what has been through a layer is refused, and no cache can keep what comes of an input."""
    nodes = list(operands)
    return any(node.meta["is_learnt"] for node in nodes) and Stage.STEP in map(stage, nodes)


def _is_whole(value: Any) -> bool:
    return all(map(_is_whole, value)) if type(value) is list else type(value) in (bool, int)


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
