"""A program bound to one set of weight addresses: its static buffers and its CUDA graphs."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from compilefast.graph.nodes import Spec, Stage
from compilefast.graph.stages import DERIVED, Depth, Segment
from compilefast.runtime.buffers import Buffers, allocate, copy_all, layout_of
from compilefast.runtime.call import Call
from compilefast.runtime.capture import CudaGraph, capture, why_no_graphs
from compilefast.runtime.loop import Branch
from compilefast.runtime.occasion import Occasion
from compilefast.runtime.overlap import Moment, find_mark
from compilefast.runtime.program import Program
from compilefast.runtime.streams import OwnStream
from compilefast.runtime.table import Table

# Each has its own copy of what depends on the conditioning. Any further ones take turns at the last.
_MOST_BRANCHES = 3
_MOST_SETS_OF_ADAPTERS = 16


def lane_of(occasion: Occasion) -> int:
    lane = min(occasion.branch.number, _MOST_BRANCHES - 1) if occasion.terms.in_loop else 0
    return lane + _MOST_BRANCHES * occasion.is_stale


def can_capture(program: Program, call: Call) -> bool:
    is_on_gpu = program.device and program.stages.on_one_gpu and all(t.is_cuda for t in call.tensors)
    return bool(is_on_gpu) and not why_no_graphs()


class _StaticPause:
    """Between two CUDA graphs: it reads where the first has written, and writes where the second reads."""

    def __init__(self, segment: Segment, tensors: list[Any]) -> None:
        self._routine = segment.routine
        self._tensors: list[Any] = [
            each if n in segment.routine.reads else None for n, each in enumerate(tensors)
        ]
        self.outputs = [allocate(spec, torch.contiguous_format) for spec in segment.specs]

    def replay(self) -> None:
        copy_all(self.outputs, self._routine(self._tensors))


class Execution:
    def __init__(
        self, program: Program, call: Call, occasion: Occasion, buffers: Buffers, use_graphs: bool
    ) -> None:
        self.program = program
        self.graphs: dict[Segment, CudaGraph] = {}
        self.wants_capture = use_graphs and can_capture(program, call)
        self.shortfall = program.why_no_kernels  # why it runs slower than it should
        self.runs = 0
        self._pauses: dict[Segment, _StaticPause] = {}
        self._addresses = b""
        self._spare_graphs: dict[bytes, CudaGraph] = {}  # for derived weights, by the weights' addresses
        self._static_outputs: list[Tensor] = []
        self._buffers = buffers
        self._derived_as_of: tuple[object, int] | None = None
        # Derived weights are shared by a module's sizes and branches, and inputs of the step by everyone.
        stages, lane = program.stages, (occasion.owner, lane_of(occasion))
        derived = {n for each in stages.segments if each.label == DERIVED for n in each.slots}
        slots = [
            ((occasion.owner,) if number in derived else lane, spec, torch.contiguous_format)
            for number, spec in enumerate(stages.slots)
        ]
        inputs = [
            (lane if index in call.conditioning else (), Spec.of(tensor), layout_of(tensor))
            for index, tensor in enumerate(call.tensors if self.wants_capture else ())
        ]
        taken = buffers.take([*slots, *inputs])
        self._slots, self._inputs = taken[: len(slots)], taken[len(slots) :]

    def point_at(self, addresses: bytes) -> None:
        """Those of all weights. Another LoRA's change no graph but that which makes the derived weights."""
        before, self._addresses = self._addresses, addresses
        segment = next((each for each in self.program.stages.segments if each.label == DERIVED), None)
        if addresses == before or not self.graphs or segment is None:
            return
        if graph := self.graphs.pop(segment, None):
            self._spare_graphs[before] = graph
        if graph := self._spare_graphs.pop(addresses, None):
            self.graphs[segment] = graph
        else:
            self.wants_capture, self.runs = True, 0
        if len(self._spare_graphs) > _MOST_SETS_OF_ADAPTERS:
            del self._spare_graphs[next(iter(self._spare_graphs))]

    def run(
        self,
        weights: list[Tensor],
        call: Call,
        occasion: Occasion,
        weights_mark: object,
        idle_since: Moment | None = None,  # the end of the latest run on these buffers and this pool
    ) -> list[Tensor]:
        """The outputs are good only until the module's next run."""
        self.runs += 1
        marks = occasion.branch.mark_conditioning(call)
        stale = [i for i, held in enumerate(self._inputs) if i not in marks or held.mark is not marks[i]]
        tensors = None if self.graphs else self._tensors(weights, call)
        kept = [
            (segment, mark)
            for segment in self.program.stages.segments
            if segment.label.stage < Stage.STEP
            and not self._holds(segment, mark := (weights_mark, *map(marks.get, segment.label.reads)))
        ]
        is_cached = self._restore_features(occasion)
        step = [
            segment
            for segment in self.program.stages.segments
            if segment.label.stage is Stage.STEP and not (is_cached and segment.label.depth is Depth.DEEP)
        ]
        early = [index for index in stale if index not in call.late]
        if self.graphs and idle_since and not kept and (ready := self._ready(call, early, idle_since)):
            opening = [segment for segment in step if not segment.label.is_late]
            self._run_aside(ready, functools.partial(self._copy_in, call, early, marks), opening)
            stale, step = [index for index in stale if index in call.late], step[len(opening) :]
        self._copy_in(call, stale, marks)
        for segment, mark in kept:
            own = None if segment in self.graphs else tensors or self._tensors(weights, call)
            self._fill(segment, mark, functools.partial(self._launch, own))
        if step[0].label.depth is Depth.TABLED:
            mark = self.program, weights_mark, *(marks[index] for index in step[0].label.reads)
            step = step[1:] if self._look_up(step[0], mark, weights, call, occasion.branch) else step
        outputs = [self._launch(tensors, segment) for segment in step][-1]
        if occasion.terms.step_cache > 1 and not is_cached and (features := self._features()) is not None:
            occasion.branch.features = self.program, features.clone()
        return outputs

    def capture(self, weights: list[Tensor], call: Call, site: OwnStream, sibling: CudaGraph | None) -> None:
        """Those segments that have no graph yet."""
        tensors, graphs, pauses = self._tensors(weights, call), dict(self.graphs), dict(self._pauses)
        last, static_outputs = self.program.stages.segments[-1], self._static_outputs
        for segment in self.program.stages.segments:
            if segment in graphs or segment in pauses:
                continue
            if segment.is_pause:
                pauses[segment] = _StaticPause(segment, tensors)
                outputs = pauses[segment].outputs
            else:
                sibling, outputs = capture(functools.partial(segment, tensors), site, sibling)
                graphs[segment] = sibling
            tensors[segment.results] = outputs
            static_outputs = outputs if segment is last else static_outputs
        self.graphs, self._pauses, self._static_outputs = graphs, pauses, static_outputs
        self.wants_capture, self.shortfall = False, self.program.why_no_kernels

    def replay_last_segment(self) -> None:
        self.graphs[self.program.stages.segments[-1]].replay()

    def drop_graphs(self, captures_again: bool) -> None:
        self.graphs, self._spare_graphs, self._pauses, self._static_outputs = {}, {}, {}, []
        self.wants_capture, self.runs = captures_again, 0

    def own_tensors(self) -> list[Tensor]:
        return [*(each.tensor for each in (*self._inputs, *self._slots)), *self._static_outputs]

    def _launch(self, tensors: list[Any] | None, segment: Segment) -> list[Tensor]:
        if tensors is not None:
            return segment(tensors)
        (self._pauses if segment.is_pause else self.graphs)[segment].replay()
        return self._static_outputs

    def _holds(self, segment: Segment, mark: object) -> bool:
        # A UNet has hundreds of derived weights, and nothing but `_fill` writes to those.
        if segment.label == DERIVED and self._derived_as_of == (mark, self._buffers.fills):
            return True
        recipes, slots = self.program.stages.recipes, self._slots
        holds = all(slots[n].mark == mark and slots[n].recipe == recipes[n] for n in segment.slots)
        if holds and segment.label == DERIVED:
            self._derived_as_of = mark, self._buffers.fills
        return holds

    def _fill(self, segment: Segment, mark: object, launch: Callable[[Segment], Any]) -> None:
        self._buffers.fills += 1
        for number in segment.slots:  # a failure half way leaves them in no known state
            self._slots[number].mark = None
        launch(segment)
        for number in segment.slots:
            self._slots[number].mark, self._slots[number].recipe = mark, self.program.stages.recipes[number]

    def _look_up(
        self, segment: Segment, mark: object, weights: list[Tensor], call: Call, branch: Branch
    ) -> bool:
        """Fill the segment's slots from the branch's table. One whose inputs change is not made again."""
        for number in segment.slots:
            self._slots[number].mark = None
        # A first step may be made again, after a replay on trust.
        table = branch.table = branch.table if branch.table and branch.step else Table(mark)
        compute, position = self.program.stages.table_row, call.timestep
        if not (branch.schedule and table.is_of_use and table.mark == mark and compute) or position is None:
            return False

        def with_timestep(timestep: Tensor) -> list[Tensor]:
            tensors = self._tensors(weights, call)
            tensors[len(weights) + position] = timestep
            return compute(tensors)

        row = table.row(call.tensors[position], branch.schedule(), with_timestep)
        if row is not None:
            copy_all([self._slots[number].tensor for number in segment.slots], row)
        return row is not None

    def _features(self) -> Tensor | None:
        """The slot of the step cache. Other loops use it too, so each keeps a copy."""
        deep = (each for each in self.program.stages.segments if each.label.depth is Depth.DEEP)
        slot = next((self._slots[number] for segment in deep for number in segment.slots), None)
        if slot is None:
            return None
        slot.mark = None
        return slot.tensor

    def _restore_features(self, occasion: Occasion) -> bool:
        """Whether this step does without its deep segments."""
        branch = occasion.branch
        if branch.step % occasion.terms.step_cache == 0 or not branch.features:
            return False
        (program, features), slot = branch.features, self._features()
        if program is not self.program or slot is None:
            return False
        slot.copy_(features)
        return True

    def _ready(self, call: Call, needed: list[int], idle_since: Moment) -> torch.cuda.Event | None:
        has_opening = self.program.stages.has_opening
        return find_mark([call.tensors[i] for i in needed], idle_since) if has_opening else None

    def _run_aside(
        self, ready: torch.cuda.Event, copy_in: Callable[[], None], opening: list[Segment]
    ) -> None:
        """Run the step's opening beside what the caller's stream is busy with."""
        side = next(iter(self.graphs.values())).site.stream
        side.wait_event(ready)
        try:
            with torch.cuda.stream(side):
                copy_in()
                for segment in opening:
                    self.graphs[segment].replay()
        finally:
            torch.cuda.current_stream(side.device).wait_stream(side)

    def _copy_in(self, call: Call, indices: Iterable[int], marks: dict[int, object]) -> None:
        pairs = [(self._inputs[index], index) for index in indices]
        for buffer, _ in pairs:
            buffer.mark = None
        copy_all([buffer.tensor for buffer, _ in pairs], [call.tensors[index] for _, index in pairs])
        for buffer, index in pairs:
            buffer.mark = marks.get(index)

    def _tensors(self, weights: list[Tensor], call: Call) -> list[Any]:
        inputs = [buffer.tensor for buffer in self._inputs] or call.tensors
        slots = (buffer.tensor for buffer in self._slots)
        return self.program.stages.with_room([*weights, *inputs, *self.program.constants, *slots])
