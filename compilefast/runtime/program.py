"""From a recording to something that runs: passes, stages, constants."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Graph, Node

from compilefast.graph.budget import Budget, attach
from compilefast.graph.nodes import Stage
from compilefast.graph.record import Condition, Recording
from compilefast.graph.result import Result
from compilefast.graph.stages import Stages, split
from compilefast.ops.dispatch import why_no_kernels
from compilefast.options import Options
from compilefast.passes import FP8_PASSES, LOOP_PASSES, run_passes
from compilefast.passes.batch_modulation import batch_modulation
from compilefast.passes.step_cache import mark_deep_features
from compilefast.runtime.binding import Binding
from compilefast.runtime.kernels import prepare_kernels
from compilefast.runtime.launches import is_short, operations_in
from compilefast.runtime.memory import budget_by_rule

# As `run_passes`, but it is also given the placeholders of the call's inputs.
Rewrite = Callable[[Graph, list[Node], Collection[str]], dict[str, int]]


@dataclass(frozen=True, eq=False)
class Program:
    """Holds no weights, so it outlives any change of their values or addresses."""

    stages: Stages
    constants: list[Tensor]
    result: Result
    written_inputs: list[int]
    conditions: list[Condition]
    budget: Budget
    rewrites: dict[str, int]
    device: torch.device | None  # the GPU that it uses, if any
    why_no_kernels: str | None
    is_short: bool  # whether its launches may well outlast its kernels
    binding: Binding = field(default_factory=Binding)


def build_program(
    recording: Recording,
    weights: list[Tensor],
    inputs: list[Tensor],
    conditioning: Collection[int],
    options: Options,
    in_loop: bool,
    late: Collection[int] = (),
    most_derived_bytes: float = math.inf,
    caches_steps: bool = False,
    timestep: int | None = None,
    rewrite: Rewrite | None = None,
) -> Program:
    """Outside a loop no stage is kept between calls, and no pass that counts on that is run."""
    devices = [*(tensor.device for tensor in inputs), *(output.device for output in recording.result.specs)]
    gpu = next((device for device in devices if device.type == "cuda"), None)
    budget = Budget(min(budget_by_rule(weights, gpu, options.precision == "fp8"), most_derived_bytes))
    if in_loop:
        attach(budget, recording.graph)
    placeholders = [node for node in recording.graph.nodes if node.op == "placeholder"]
    for index in conditioning:
        placeholders[len(weights) + index].meta["is_conditioning"] = True
    if caches_steps:
        mark_deep_features(recording.graph)
    operations = operations_in(recording.graph)
    skip = skipped_passes(options, in_loop)
    if rewrite:
        rewrites = rewrite(recording.graph, placeholders[len(weights) :][: len(inputs)], skip)
    else:
        rewrites = run_passes(recording.graph, skip)
    is_batched = in_loop and not late and not caches_steps and "batch_modulation" not in skip
    if is_batched and timestep is not None:
        products = batch_modulation(recording.graph, placeholders[len(weights) + timestep])
        rewrites |= {"batch_modulation": products} if products else {}
    awaited = [placeholders[len(weights) + index] for index in late if "overlap_controlnet" not in skip]
    kept = (Stage.WEIGHTS, Stage.CONDITIONING) if in_loop else ()
    stages = split(recording.graph, len(weights), kept, awaited)
    constants = stages.constants([*weights, *inputs, *recording.literals])
    no_kernels = why_no_kernels(gpu) if gpu else None
    if gpu and not no_kernels:
        prepare_kernels(recording.graph)
    return Program(
        stages,
        constants=[*recording.literals, *constants],
        result=recording.result,
        written_inputs=recording.written_inputs,
        conditions=recording.conditions,
        budget=budget,
        rewrites=rewrites | ({"step_cache": 1} if caches_steps else {}),
        device=gpu,
        why_no_kernels=no_kernels,
        is_short=is_short(operations, sum(stages.step_ops.values()), gpu, in_loop),
    )


def skipped_passes(options: Options, in_loop: bool) -> list[str]:
    return [
        *options.disable,
        *(() if in_loop else LOOP_PASSES),
        *(() if options.precision == "fp8" else FP8_PASSES),
    ]
