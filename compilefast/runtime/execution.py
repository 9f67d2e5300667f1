"""A program bound to one set of weight addresses: its static buffers and its CUDA graphs."""

import functools

import torch
from torch import Tensor

from compilefast.graph.nodes import Spec, Stage
from compilefast.runtime.buffers import Buffers, copy_all, layout_of
from compilefast.runtime.call import Call
from compilefast.runtime.capture import capture
from compilefast.runtime.program import Program


class Execution:
    def __init__(self, program: Program, call: Call, buffers: Buffers, use_graphs: bool) -> None:
        self.program = program
        self.graphs: dict[Stage, torch.cuda.CUDAGraph] = {}
        self.wants_capture = use_graphs and program.stages.on_one_gpu and all(t.is_cuda for t in call.tensors)
        self.shortfall = program.why_no_kernels  # why it runs slower than it should
        slots = [(spec, torch.contiguous_format) for spec in program.stages.slots]
        inputs = [(Spec.of(t), layout_of(t)) for t in call.tensors] if self.wants_capture else []
        taken = buffers.take([*slots, *inputs])
        self._slots, self._static_inputs = taken[: len(slots)], taken[len(slots) :]
        self._static_outputs: list[Tensor] = []

    def run(self, weights: list[Tensor], call: Call, first_stage: Stage) -> list[Tensor]:
        """The outputs are good only until the module's next run."""
        if self._static_inputs:
            stale = [
                i for i in range(len(call.tensors)) if first_stage < Stage.STEP or i not in call.conditioning
            ]
            copy_all([self._static_inputs[i] for i in stale], [call.tensors[i] for i in stale])
        if self.graphs:
            for stage, graph in self.graphs.items():
                if stage >= first_stage:
                    graph.replay()
            return self._static_outputs
        tensors = self._tensors(weights, self._static_inputs or call.tensors)
        for stage, function in self.program.stages.functions.items():
            if stage >= first_stage:
                outputs = function(tensors)
        return outputs

    def capture(
        self, weights: list[Tensor], stream: torch.cuda.Stream, sibling: torch.cuda.CUDAGraph | None
    ) -> None:
        self.wants_capture = False
        tensors = self._tensors(weights, self._static_inputs)
        graphs = {}
        for stage, function in self.program.stages.functions.items():
            sibling, outputs = capture(functools.partial(function, tensors), stream, sibling)
            graphs[stage] = sibling
        self.graphs, self._static_outputs = graphs, outputs

    def _tensors(self, weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        return [*weights, *inputs, *self.program.constants, *self._slots]
