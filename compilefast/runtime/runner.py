"""Build programs, and run them on shared buffers and CUDA graphs. The caller holds the runner's lock."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.counters import Counters
from compilefast.errors import is_ours, reason_of
from compilefast.graph.holes import layers_in_holes
from compilefast.graph.record import Recording
from compilefast.locks import ProcessLock
from compilefast.ops.dispatch import allows_hopper_kernels, hopper_kernels
from compilefast.options import Options
from compilefast.runtime import memory
from compilefast.runtime.binding import binding_of
from compilefast.runtime.buffers import Buffers
from compilefast.runtime.call import Call
from compilefast.runtime.capture import caller_is_capturing
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.runtime.execution import Execution
from compilefast.runtime.executions import Executions
from compilefast.runtime.notes import notes_on
from compilefast.runtime.occasion import Occasion
from compilefast.runtime.outputs import copied_out
from compilefast.runtime.overlap import Moment, now
from compilefast.runtime.program import Program, build_program
from compilefast.runtime.programs import Programs
from compilefast.runtime.streams import OwnStream
from compilefast.runtime.weights import Weights
from compilefast.torch_internals import current_stream_handle

_SMALLEST_BUDGET = 2**27  # bytes; below it, the next step down is to none
_read_by_callers_graphs: dict[int, Tensor] = {}  # nothing tells when those graphs die


class Runner:
    """For one module, or for all the regions of one. Those that are alike then share their programs."""

    def __init__(
        self,
        options: Options,
        counters: Counters,
        lock: ProcessLock,
        sets_of_weights: int = 1,  # how many modules take turns at its programs, without saying who they are
    ) -> None:
        self.lock = lock
        self.programs = Programs(options.max_graphs)
        self.reused_weights = False  # whether the latest run went on with a loop, on unwritten weights
        self._options = options
        self._counters = counters
        self._sets_of_weights = sets_of_weights
        self._names = itertools.count()
        self._sizes: dict[Hashable, tuple[int, int]] = {}  # of each one's derived weights, and of its own
        self._derived_share = math.inf
        self._executions = Executions(lock)
        self._buffers = Buffers()
        self._capture_streams: dict[tuple[torch.device, int], OwnStream] = {}
        self._last_stream: torch.cuda.Stream | None = None
        self._last_handle: Hashable = None
        self._idle_since: Moment | None = None
        memory.tenants.add(self)

    def find(self, key: Hashable, weights: Weights, call: Call) -> Program | None:
        return self.programs.find(key, weights, call)

    def add(
        self, key: Hashable, recording: Recording, weights: Weights, call: Call, occasion: Occasion
    ) -> Program:
        self._sizes.setdefault(occasion.owner, (0, weights.nbytes))
        terms = occasion.terms
        with _plain_mode(None, self._options):
            program = build_program(
                recording,
                weights.tensors if recording.scales is None else [*weights.tensors, recording.scales],
                call.tensors,
                call.conditioning,
                self._options,
                terms.in_loop,
                call.late,
                min(terms.derived_share, self._derived_share) * max(1, weights.nbytes),
                caches_steps=terms.step_cache > 1,
                timestep=call.timestep,
                rewrite=occasion.rewrite,
            )
        program = replace(program, binding=binding_of(recording, weights, call))
        self.programs.add(key, program)
        self._executions.drop(lambda key: key.program not in self.programs)
        self._counters.count_compile(program.rewrites, program.stages.step_ops)
        return program

    def admit(self, let_go: Callable[[], None]) -> int:
        """Make room for one more module's `max_graphs`, and return the name that it goes by here.

        `let_go` is a method, which is called when that module's weights leave. With its object goes the room.
        """
        owners = self._executions.on_departure
        for gone in [owner for owner, method in owners.items() if method() is None]:
            self.release(gone)
            del owners[gone]
        owners[owner := next(self._names)] = weakref.WeakMethod(let_go)
        self.programs.most = self._options.max_graphs * len(owners)
        return owner

    def can_replay(self, program: Program, weights: Weights, occasion: Occasion) -> bool:
        """Whether a call is safe to run on trust, and to throw away if the module has changed."""
        execution = self._executions.find(program, weights, occasion)
        return (
            execution is not None
            and bool(execution.graphs)
            and not execution.shortfall
            and not program.written_inputs
            and weights.are_in_place()
        )

    def run(self, program: Program, weights: Weights, call: Call, occasion: Occasion) -> list[Tensor]:
        """The caller's own copies of the outputs, then the new values of the inputs that are written to."""
        own = functools.partial(copied_out, program, layout=occasion.layout)
        if torch.is_inference_mode_enabled():  # they are the caller's kind of tensor
            own = torch.inference_mode()(own)
        with _plain_mode(program.device, self._options, weights.layers):
            if program.device and caller_is_capturing():
                return own(_run_in_callers_graph(program, weights, call))
            execution = self._executions.find(program, weights, occasion)
            with nullcontext() if execution else garbage_collection_paused():
                execution = execution or self._start(program, weights, call, occasion)
                values = self._execute(execution, weights, call, occasion)
                outputs = own(
                    values, lasting=None if execution.graphs else _lasting(execution, weights, call)
                )
            del values
            if execution.runs == 1:  # Kernels on trial have had their verdict only now.
                for note in notes_on(program, self._wants_graphs(program, occasion)):
                    self._counters.note(*note)
            opens = execution.graphs and program.stages.has_opening
            self._idle_since = now(program.device) if program.device and opens else None
            self._executions.keep(execution, weights, occasion, self.programs.most * self._sets_of_weights)
            # Where weights come and go, a capture waits until they have come back once. One that found
            # no memory is tried again, at ever longer intervals.
            come_and_go = self._sets_of_weights > 1 or (
                self._executions.have_seen_weights_leave
                and occasion.terms.graphs == "if short"
                and not occasion.terms.in_loop
            )
            is_due = execution.runs >= 1 + come_and_go and execution.runs.bit_count() == 1
            if execution.wants_capture and is_due:
                self._capture(execution, weights, call)
        if execution.shortfall:
            self._counters.refuse_if_strict(execution.shortfall)
            self._counters.count_fallback(execution.shortfall)
        return outputs

    def release(self, owner: Hashable = None) -> None:
        """Give up all buffers and graphs, or one module's. The programs stay."""
        if owner is None:
            self._executions.drop()
        elif self._sizes.pop(owner, None):
            self._executions.drop(lambda key: key.owner == owner)

    def derived_bytes(self, device: torch.device) -> int:
        most = max((p.budget.spent for p in self.programs if p.device == device), default=0)
        return max(most, sum(derived for derived, _ in self._sizes.values())) if most else 0

    def holds_memory(self, device: torch.device) -> bool:
        return self.derived_bytes(device) > 0 or any(
            execution.graphs and execution.program.device == device for execution in self._executions
        )

    def give_way(self, device: torch.device) -> None:
        self.release()
        if spent := self.derived_bytes(device):
            most = spent // 2 if spent // 2 >= _SMALLEST_BUDGET else 0
            self._derived_share = most / max(1, sum(own for _, own in self._sizes.values()))
            self._sizes.clear()
            for program in self.programs:
                if program.budget.spent:
                    self.programs.remove(program)
            message = f"memory ran out, so the budget for derived weights is down to {most / 2**30:.2f} GiB"
            self._counters.note("out of memory", message, warn=True)

    def _wants_graphs(self, program: Program, occasion: Occasion) -> bool:
        graphs = occasion.terms.graphs
        return self._options.cuda_graphs and (
            graphs == "always" or (graphs == "if short" and program.is_short)
        )

    def _start(self, program: Program, weights: Weights, call: Call, occasion: Occasion) -> Execution:
        derived, _ = self._sizes.get(occasion.owner, (0, 0))
        self._sizes[occasion.owner] = max(derived, program.budget.spent), weights.nbytes
        return Execution(program, call, occasion, self._buffers, self._wants_graphs(program, occasion))

    def _execute(
        self, execution: Execution, weights: Weights, call: Call, occasion: Occasion
    ) -> list[Tensor]:
        if execution.program.device:
            self._wait_for_last_stream(execution.program.device)
        execution.point_at(weights.addresses)
        binding = execution.program.binding
        scales, were_written = binding.load(weights, call)
        mark, self.reused_weights = occasion.branch.mark_weights(occasion.owner, weights, scales)
        idle_since, self._idle_since = None if were_written else self._idle_since, None
        return execution.run(binding.after(weights), call, occasion, mark, idle_since)

    def _capture(self, execution: Execution, weights: Weights, call: Call) -> None:
        device: Any = execution.program.device
        # An opening runs on the stream that captured it, and goes first where it meets the other model.
        priority = -1 if execution.program.stages.has_opening else 0
        # A pool dies with its last graph, so it is found through a live one and never by its handle.
        siblings = [e for e in self._executions if e.graphs and e.program.device == device]
        sibling = next(iter(siblings[0].graphs.values())) if siblings else None
        if sibling is None and self._executions.have_seen_weights_leave:
            torch.cuda.empty_cache()  # Its user is short of memory, and a new pool cannot use what is cached.
        for is_last_try in (False, True):
            try:
                if (device, priority) not in self._capture_streams:
                    self._capture_streams[device, priority] = OwnStream(device, priority)
                execution.capture(
                    execution.program.binding.after(weights),
                    call,
                    self._capture_streams[device, priority],
                    sibling,
                )
            except Exception as error:
                execution.wants_capture = isinstance(error, torch.OutOfMemoryError) or not is_ours(error)
                if not is_ours(error) or (
                    execution.wants_capture and is_last_try and memory.can_step_down(device)
                ):
                    raise
                execution.shortfall = f"it runs without a CUDA graph ({reason_of(error)})"
            else:
                self._counters.count("captures")
            if not execution.wants_capture:
                return
            torch.cuda.empty_cache()  # during a capture, the allocator cannot do that for itself

    def _wait_for_last_stream(self, device: torch.device) -> None:
        """Callers on different streams share the buffers, and so have to take turns on the GPU too."""
        if (handle := (device, current_stream_handle(device))) == self._last_handle:
            return
        stream = torch.cuda.current_stream(device)
        if self._last_stream is not None:
            stream.wait_stream(self._last_stream)
        self._last_stream, self._last_handle = stream, handle


def _lasting(execution: Execution, weights: Weights, call: Call) -> list[Tensor]:
    """All the memory that outlives a run."""
    program = execution.program
    return [*execution.own_tensors(), *call.tensors, *program.constants, *program.binding.after(weights)]


def _run_in_callers_graph(program: Program, weights: Weights, call: Call) -> list[Tensor]:
    """Every segment, on buffers from the caller's pool: its replays must not depend on anything of ours."""
    _read_by_callers_graphs.update((id(constant), constant) for constant in program.constants)
    alone = Occasion()
    execution = Execution(program, call, alone, Buffers(), use_graphs=False)
    return execution.run(program.binding.for_callers_graph(weights, call), call, alone, weights_mark=object())


def _plain_mode(
    device: torch.device | None, options: Options, layers: Sequence[nn.Module] = ()
) -> AbstractContextManager[Any]:
    """Buffers made here work in and out of inference mode. Autocast's casts are in the graph already.

    Only what is not so already is switched, since a model may have a hundred regions in each step.
    """
    changes: list[Callable[[], AbstractContextManager[Any]]] = []
    if torch.is_inference_mode_enabled() or torch.is_grad_enabled():
        changes += functools.partial(torch.inference_mode, False), torch.no_grad
    if (allowed := "hopper_kernels" not in options.disable) != allows_hopper_kernels():
        changes.append(functools.partial(hopper_kernels, allowed))
    for kind in filter(torch.is_autocast_enabled, ("cuda", "cpu")):
        changes.append(functools.partial(torch.autocast, kind, enabled=False))
    if device and device.index != torch.cuda.current_device():
        changes.append(functools.partial(torch.cuda.device, device))
    if layers:
        changes.append(functools.partial(layers_in_holes, layers))
    return _all_of(changes) if changes else nullcontext()


@contextmanager
def _all_of(contexts: list[Callable[[], AbstractContextManager[Any]]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield
