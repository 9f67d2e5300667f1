"""One module's programs and executions, least recently used out first. The caller holds a lock."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from compilefast.counters import Counters
from compilefast.errors import Unsupported, reason_of
from compilefast.graph.nodes import Stage
from compilefast.graph.record import Recording
from compilefast.options import Options
from compilefast.runtime.buffers import Buffers, allocate, copy_all
from compilefast.runtime.call import Call
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.runtime.execution import Execution
from compilefast.runtime.program import Program, build_program
from compilefast.runtime.reuse import Visit, describe_visit, first_stale_stage
from compilefast.runtime.weights import Weights
from compilefast.torch_internals import shares_storage

# Records the call, and returns with it the module's structure and weights as that left them.
Recorder = Callable[[], tuple[Recording, Hashable, Weights]]


class Runner:
    def __init__(
        self,
        options: Options,
        counters: Counters,
        in_loop: bool = False,
        use_graphs: bool = True,
        output_layout: torch.memory_format | None = None,  # None: the strides that eager gave
    ) -> None:
        self._options = options
        self._counters = counters
        self._in_loop = in_loop
        self._use_graphs = use_graphs and options.cuda_graphs
        self._output_layout = output_layout
        self._programs: OrderedDict[Hashable, Program | str] = OrderedDict()  # or why there is none
        self._executions: OrderedDict[Hashable, Execution] = OrderedDict()
        self._buffers = Buffers()
        self._previous: Visit | None = None
        self.reused_weights = False  # whether the latest run went on with a loop, on unwritten weights
        self._capture_streams: dict[tuple[torch.device, int], torch.cuda.Stream] = {}
        self._last_stream: torch.cuda.Stream | None = None

    def run(
        self, record: Recorder, structure: Hashable, weights: Weights, call: Call, timestep: Any = None
    ) -> Any:
        key = (structure, call.signature)
        is_known = (key, weights.addresses) in self._executions or isinstance(self._programs.get(key), str)
        with nullcontext() if is_known else garbage_collection_paused():
            return self._run(record, structure, weights, call, timestep)

    def can_replay(self, structure: Hashable, weights: Weights, call: Call) -> bool:
        """Whether this call is safe to run on trust, and to throw away if the module has changed."""
        key = (structure, call.signature)
        execution = self._executions.get((key, weights.addresses))
        return (
            execution is not None
            and self._programs.get(key) is execution.program
            and bool(execution.graphs)
            and not execution.shortfall
            and not execution.program.written_inputs
            and weights.are_in_place()
        )

    def _run(self, record: Recorder, structure: Hashable, weights: Weights, call: Call, timestep: Any) -> Any:
        program = self._programs.get((structure, call.signature))
        if program is None:
            program, structure, weights = self._compile(record, structure, call)
        key = (structure, call.signature)
        self._keep(self._programs, key, program)
        if isinstance(program, str):
            raise Unsupported(program)
        _require_separate_writes(program, weights, call)

        with _plain_mode(program.device):
            execution = self._executions.get((key, weights.addresses))
            if execution is None:
                with self._not_retrying(key, Exception):
                    execution = Execution(program, call, self._buffers, self._use_graphs)
                    outputs = self._execute(execution, weights, call, timestep)
                if program.device and execution.wants_capture:
                    self._capture(execution, weights, call, program.device)
            else:
                outputs = self._execute(execution, weights, call, timestep)
            self._keep(self._executions, (key, weights.addresses), execution)
            if execution.shortfall:
                self._counters.count_fallback(execution.shortfall)
        # Last, so that a failure above leaves the inputs as they were for the original to run on.
        with torch.no_grad():
            copy_all([call.tensors[i] for i in program.written_inputs], outputs[len(program.result.specs) :])
        return program.result.build(outputs)

    def _compile(
        self, record: Recorder, structure: Hashable, call: Call
    ) -> tuple[Program, Hashable, Weights]:
        # Any other error of a recording may come from the arguments' values.
        with self._not_retrying((structure, call.signature), Unsupported):
            recording, structure, weights = record()
        with self._not_retrying((structure, call.signature), Exception), _plain_mode(None):
            program = build_program(
                recording,
                weights.tensors,
                call.tensors,
                call.conditioning,
                self._options,
                self._in_loop,
                call.late,
            )
        self._counters.count_compile(program.rewrites, program.stages.step_ops)
        return program, structure, weights

    def _execute(self, execution: Execution, weights: Weights, call: Call, timestep: Any) -> list[Tensor]:
        """Returns the caller's own copies of the outputs."""
        if execution.program.device:
            self._wait_for_last_stream()
        visit = describe_visit(execution, weights, call, timestep)
        first_stage = first_stale_stage(self._previous, visit)
        self._previous = None  # a failure half way leaves the shared buffers in no known state
        values = execution.run(weights.tensors, call, first_stage)
        self._previous, self.reused_weights = visit, first_stage > Stage.WEIGHTS
        result = execution.program.result
        outputs = [
            allocate(spec, self._output_layout)
            if self._output_layout
            else torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device=spec.device)
            for spec, strides in zip(result.specs, result.strides, strict=True)
        ]
        copy_all(outputs, values[: len(outputs)])
        return [*outputs, *(value.clone() for value in values[len(outputs) :])]

    def _capture(self, execution: Execution, weights: Weights, call: Call, device: torch.device) -> None:
        # A graph keeps the cuBLAS workspace of the stream that captured it, and PyTorch hands out the same
        # few streams again and again. One that runs beside another model's takes it from another pool.
        priority = -1 if execution.program.stages.opening else 0
        if (device, priority) not in self._capture_streams:
            self._capture_streams[device, priority] = torch.cuda.Stream(device, priority)
        # A pool dies with its last graph, so it is found through a live one and never by its handle.
        siblings = (
            e.graphs[Stage.STEP] for e in self._executions.values() if e.graphs and e.program.device == device
        )
        try:
            execution.capture(
                weights.tensors, call, self._capture_streams[device, priority], next(siblings, None)
            )
        except Exception as error:
            execution.shortfall = f"it runs without a CUDA graph ({reason_of(error)})"
        else:
            self._counters.count("captures")

    def _wait_for_last_stream(self) -> None:
        """Callers on different streams share the buffers, and so have to take turns on the GPU too."""
        stream = torch.cuda.current_stream()
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream

    @contextmanager
    def _not_retrying(self, key: Hashable, lasting: type[Exception]) -> Iterator[None]:
        """Remember a failure that would only recur, so that each step does not pay for it again."""
        try:
            yield
        except lasting as error:
            if not isinstance(error, torch.OutOfMemoryError):
                self._keep(self._programs, key, reason_of(error))
            raise

    def _keep(self, cache: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
        cache[key] = value
        cache.move_to_end(key)
        if len(cache) > self._options.max_graphs:
            cache.popitem(last=False)


def _require_separate_writes(program: Program, weights: Weights, call: Call) -> None:
    for index in program.written_inputs:
        if sum(shares_storage(call.tensors[index], other) for other in (*call.tensors, *weights.tensors)) > 1:
            raise Unsupported("an input that is written to shares its memory with another")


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
