"""A program bound to one set of weight addresses: its static buffers and its CUDA graphs."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from compilefast.graph.nodes import Spec, Stage
from compilefast.runtime.buffers import Buffers, copy_all, layout_of
from compilefast.runtime.call import Call
from compilefast.runtime.capture import CudaGraph, capture
from compilefast.runtime.overlap import Moment, find_mark, now
from compilefast.runtime.program import Program
from compilefast.runtime.streams import OwnStream


class Execution:
    def __init__(self, program: Program, call: Call, buffers: Buffers, use_graphs: bool) -> None:
        self.program = program
        self.graphs: dict[Stage, CudaGraph] = {}
        self.wants_capture = use_graphs and program.stages.on_one_gpu and all(t.is_cuda for t in call.tensors)
        self.shortfall = program.why_no_kernels  # why it runs slower than it should
        self.runs = 0
        slots = [(spec, torch.contiguous_format) for spec in program.stages.slots]
        inputs = [(Spec.of(t), layout_of(t)) for t in call.tensors] if self.wants_capture else []
        taken = buffers.take([*slots, *inputs])
        self._slots, self._static_inputs = taken[: len(slots)], taken[len(slots) :]
        self._static_outputs: list[Tensor] = []
        self._opening: CudaGraph | None = None
        self._last_run: Moment | None = None

    def run(self, weights: list[Tensor], call: Call, first_stage: Stage) -> list[Tensor]:
        """The outputs are good only until the module's next run."""
        self.runs += 1
        stale = [
            i for i in range(len(call.tensors)) if first_stage < Stage.STEP or i not in call.conditioning
        ]
        if first_stage is Stage.STEP and self._open_early(call, [i for i in stale if i not in call.late]):
            self._copy_in(call, call.late)
            self.graphs[Stage.STEP].replay()
        elif self.graphs:
            self._copy_in(call, stale)
            for stage, graph in self.graphs.items():
                if stage is Stage.STEP and self._opening:
                    self._opening.replay()
                if stage >= first_stage:
                    graph.replay()
        else:
            self._copy_in(call, stale)
            return self.program.stages.run(self._tensors(weights, call), first_stage)
        if self._opening:
            self._last_run = now(self._opening.site.stream.device)
        return self._static_outputs

    def capture(
        self,
        weights: list[Tensor],
        call: Call,
        site: OwnStream,
        sibling: CudaGraph | None,
    ) -> None:
        stages, tensors = self.program.stages, self._tensors(weights, call)
        graphs, opening = {}, None
        for stage, function in stages.functions.items():
            if stage is Stage.STEP and stages.opening:
                sibling, handed_on = capture(functools.partial(stages.opening, tensors), site, sibling)
                opening, tensors = sibling, [*tensors, *handed_on]
            sibling, outputs = capture(functools.partial(function, tensors), site, sibling)
            graphs[stage] = sibling
        self.graphs, self._opening, self._static_outputs = graphs, opening, outputs
        self.wants_capture, self.shortfall = False, self.program.why_no_kernels

    def _open_early(self, call: Call, needed: list[int]) -> bool:
        """Run the step's opening beside what the caller's stream is busy with, if that is proven safe."""
        if self._opening is None or self._last_run is None:
            return False
        ready = find_mark([call.tensors[i] for i in needed], self._last_run)
        if ready is None:
            return False
        graph, side = self._opening, self._opening.site.stream
        side.wait_event(ready)
        try:
            with torch.cuda.stream(side):
                self._copy_in(call, needed)
                graph.replay()
        finally:
            torch.cuda.current_stream(side.device).wait_stream(side)
        return True

    def _copy_in(self, call: Call, indices: Sequence[int]) -> None:
        if self._static_inputs:
            copy_all([self._static_inputs[i] for i in indices], [call.tensors[i] for i in indices])

    def _tensors(self, weights: list[Tensor], call: Call) -> list[Tensor]:
        return [*weights, *(self._static_inputs or call.tensors), *self.program.constants, *self._slots]
