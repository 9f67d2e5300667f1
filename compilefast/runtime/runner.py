"""Build one module's programs, and run them on its buffers and CUDA graphs. The caller holds its lock."""

import functools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from compilefast.counters import Counters
from compilefast.errors import Unsupported, is_ours, reason_of
from compilefast.graph.nodes import Stage
from compilefast.graph.record import Recording
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.runtime import memory
from compilefast.runtime.buffers import Buffers, allocate, copy_all
from compilefast.runtime.call import Call
from compilefast.runtime.capture import caller_is_capturing, why_no_graphs
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.runtime.execution import Execution
from compilefast.runtime.notes import notes_on
from compilefast.runtime.program import Program, build_program
from compilefast.runtime.programs import Programs
from compilefast.runtime.reuse import Visit, describe_visit, first_stale_stage
from compilefast.runtime.streams import OwnStream
from compilefast.runtime.weights import Weights

_SMALLEST_BUDGET = 2**27  # bytes; below it, the next step down is to none
_read_by_callers_graphs: dict[int, Tensor] = {}  # nothing tells when those graphs die


class Runner:
    def __init__(
        self,
        options: Options,
        counters: Counters,
        lock: ProcessLock,
        in_loop: bool = False,
        use_graphs: bool = True,
        sets_of_weights: int = 1,  # how many modules take turns at its programs
    ) -> None:
        self.lock = lock
        self.programs = Programs(options.max_graphs)
        self.reused_weights = False  # whether the latest run went on with a loop, on unwritten weights
        self._options = options
        self._counters = counters
        self._in_loop = in_loop
        self._use_graphs = use_graphs and options.cuda_graphs
        self._most_executions = options.max_graphs * sets_of_weights
        # Where weights come and go, a capture waits until they have come back once.
        self._first_captured_run = 1 if sets_of_weights == 1 else 2
        self._most_derived_bytes = math.inf
        self._executions: OrderedDict[tuple[Program, bytes], Execution] = OrderedDict()
        self._buffers = Buffers()
        self._previous: Visit | None = None
        self._capture_streams: dict[tuple[torch.device, int], OwnStream] = {}
        self._last_stream: torch.cuda.Stream | None = None
        memory.tenants.add(self)

    def find(self, key: Hashable, weights: Weights, call: Call) -> Program | None:
        found = self.programs.find(key, weights.tensors, call.tensors)
        if isinstance(found, str):
            raise Unsupported(found)
        return found

    def add(self, key: Hashable, recording: Recording, weights: Weights, call: Call) -> Program:
        with _plain_mode(None):
            program = build_program(
                recording,
                weights.tensors,
                call.tensors,
                call.conditioning,
                self._options,
                self._in_loop,
                call.late,
                self._most_derived_bytes,
            )
        self.programs.add(key, program)
        self._executions = OrderedDict(
            item for item in self._executions.items() if item[0][0] in self.programs
        )
        self._counters.count_compile(program.rewrites, program.stages.step_ops)
        return program

    def can_replay(self, program: Program, weights: Weights) -> bool:
        """Whether a call is safe to run on trust, and to throw away if the module has changed."""
        execution = self._executions.get((program, weights.addresses))
        return (
            execution is not None
            and bool(execution.graphs)
            and not execution.shortfall
            and not program.written_inputs
            and weights.are_in_place()
        )

    def run(
        self,
        program: Program,
        weights: Weights,
        call: Call,
        timestep: Any = None,
        layout: torch.memory_format | None = None,  # of the outputs; None for eager's strides
    ) -> list[Tensor]:
        """The caller's own copies of the outputs, then the new values of the inputs that are written to."""
        own = functools.partial(copied_out, program, layout=layout)
        if torch.is_inference_mode_enabled():  # they are the caller's kind of tensor
            own = torch.inference_mode()(own)
        with _plain_mode(program.device):
            if program.device and caller_is_capturing():
                return own(_run_in_callers_graph(program, weights, call))
            key = (program, weights.addresses)
            execution = self._executions.get(key)
            if execution is None:
                use_graphs = self._use_graphs and program.device is not None and not why_no_graphs()
                execution = Execution(program, call, self._buffers, use_graphs)
                with garbage_collection_paused():
                    outputs = own(self._execute(execution, weights, call, timestep))
                self._note(program)
            else:
                outputs = own(self._execute(execution, weights, call, timestep))
            self._keep(key, execution)
            # One that found no memory is tried again, at ever longer intervals.
            is_due = execution.runs >= self._first_captured_run and execution.runs.bit_count() == 1
            if execution.wants_capture and is_due:
                self._capture(execution, weights, call)
        if execution.shortfall:
            self._counters.refuse_if_strict(execution.shortfall)
            self._counters.count_fallback(execution.shortfall)
        return outputs

    def release(self) -> None:
        """Give up all buffers and graphs. The programs stay."""
        self._executions.clear()
        self._previous = None

    def derived_bytes(self, device: torch.device) -> int:
        return max((p.budget.spent for p in self.programs if p.device == device), default=0)

    def holds_memory(self, device: torch.device) -> bool:
        executions = list(self._executions.values())
        return self.derived_bytes(device) > 0 or any(
            e.graphs and e.program.device == device for e in executions
        )

    def give_way(self, device: torch.device) -> None:
        self.release()
        if spent := self.derived_bytes(device):
            self._most_derived_bytes = spent // 2 if spent // 2 >= _SMALLEST_BUDGET else 0
            for program in self.programs:
                if program.budget.spent > self._most_derived_bytes:
                    self.programs.remove(program)
            self._counters.note(
                "out of memory",
                f"memory ran out, so the budget for derived weights is down to "
                f"{self._most_derived_bytes / 2**30:.2f} GiB",
                warn=True,
            )

    def _execute(self, execution: Execution, weights: Weights, call: Call, timestep: Any) -> list[Tensor]:
        if execution.program.device:
            self._wait_for_last_stream()
        visit = describe_visit(execution, weights, call, timestep)
        first_stage = first_stale_stage(self._previous, visit)
        self._previous = None  # a failure half way leaves the shared buffers in no known state
        values = execution.run(weights.tensors, call, first_stage)
        self._previous, self.reused_weights = visit, first_stage > Stage.WEIGHTS
        return values

    def _capture(self, execution: Execution, weights: Weights, call: Call) -> None:
        device: Any = execution.program.device
        # An opening runs on the stream that captured it, and goes first where it meets the other model.
        priority = -1 if execution.program.stages.opening else 0
        # A pool dies with its last graph, so it is found through a live one and never by its handle.
        siblings = [e for e in self._executions.values() if e.graphs and e.program.device == device]
        sibling = siblings[0].graphs[Stage.STEP] if siblings else None
        for is_last_try in (False, True):
            try:
                if (device, priority) not in self._capture_streams:
                    self._capture_streams[device, priority] = OwnStream(device, priority)
                execution.capture(weights.tensors, call, self._capture_streams[device, priority], sibling)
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

    def _wait_for_last_stream(self) -> None:
        """Callers on different streams share the buffers, and so have to take turns on the GPU too."""
        stream = torch.cuda.current_stream()
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream

    def _keep(self, key: tuple[Program, bytes], execution: Execution) -> None:
        self._executions[key] = execution
        self._executions.move_to_end(key)
        if len(self._executions) > self._most_executions:
            self._executions.popitem(last=False)

    def _note(self, program: Program) -> None:
        for note in notes_on(program, self._use_graphs):
            self._counters.note(*note)


def copied_out(program: Program, values: list[Tensor], layout: torch.memory_format | None) -> list[Tensor]:
    result = program.result
    outputs = [
        allocate(spec, layout)
        if layout and not result.has_views
        else torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device=spec.device)
        for spec, strides in zip(result.specs, result.strides, strict=True)
    ]
    copy_all(outputs, values[: len(outputs)])
    return [*outputs, *(value.clone() for value in values[len(outputs) :])]


def _run_in_callers_graph(program: Program, weights: Weights, call: Call) -> list[Tensor]:
    """Every stage, on buffers from the caller's pool: its replays must not depend on anything of ours."""
    _read_by_callers_graphs.update((id(constant), constant) for constant in program.constants)
    return Execution(program, call, Buffers(), use_graphs=False).run(weights.tensors, call, Stage.WEIGHTS)


@contextmanager
def _plain_mode(device: torch.device | None) -> Iterator[None]:
    """Buffers made here work in and out of inference mode. Autocast's casts are in the graph already."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in ("cuda", "cpu"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if device:
            stack.enter_context(torch.cuda.device(device))
        yield
