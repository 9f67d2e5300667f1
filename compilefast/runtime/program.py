"""From a recording to something that runs: passes, stages, constants."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from compilefast.graph.nodes import Stage
from compilefast.graph.record import Recording, Result
from compilefast.graph.stages import Stages, split
from compilefast.passes import LOOP_PASSES, run_passes


@dataclass(frozen=True)
class Program:
    """Holds no weights, so it outlives any change of their values or addresses."""

    stages: Stages
    constants: list[Tensor]
    result: Result
    written_inputs: list[int]
    rewrites: dict[str, int]
    device: torch.device | None  # the GPU that it uses, if any


def build_program(
    recording: Recording,
    weights: list[Tensor],
    inputs: list[Tensor],
    conditioning: Collection[int],
    disable: Collection[str],
    in_loop: bool,
) -> Program:
    """Outside a loop no stage is kept between calls, and no pass that counts on that is run."""
    placeholders = recording.graph.find_nodes(op="placeholder")
    for index in conditioning:
        placeholders[len(weights) + index].meta["is_conditioning"] = True
    rewrites = run_passes(recording.graph, skip=disable if in_loop else (*disable, *LOOP_PASSES))
    stages = split(recording.graph, kept=(Stage.WEIGHTS, Stage.CONDITIONING) if in_loop else ())
    constants = stages.constants([*weights, *inputs, *recording.literals])
    devices = [*(tensor.device for tensor in inputs), *(spec.device for spec in recording.result.specs)]
    return Program(
        stages,
        constants=[*recording.literals, *constants],
        result=recording.result,
        written_inputs=recording.written_inputs,
        rewrites=rewrites,
        device=next((device for device in devices if device.type == "cuda"), None),
    )
