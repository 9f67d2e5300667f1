"""What a run has to know beyond its call."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from compilefast.runtime.loop import Branch
from compilefast.runtime.program import Rewrite


class Terms(NamedTuple):
    """What a module's programs may keep between calls."""

    in_loop: bool = False  # derived weights, and what depends on the conditioning
    derived_share: float = math.inf  # how large derived weights may be, against the module's own
    graphs: Literal["always", "if short", "never"] = "always"
    step_cache: int = 1
    shares_blocks: bool = False  # whether those that are alike are recorded and rewritten once


FRUGAL = Terms(graphs="never")  # for weights that are offloaded, cast or packed, which is done to save memory


@dataclass(frozen=True)
class Occasion:
    terms: Terms = field(default_factory=Terms)
    branch: Branch = field(default_factory=Branch)  # by default, of a loop with one step
    layout: torch.memory_format | None = None  # of the outputs; None for eager's strides
    owner: Hashable = None  # tells apart the modules that share a runner
    rewrite: Rewrite | None = None  # for a new program, in place of the usual passes
    is_stale: bool = False  # such a step of a split program has CUDA graphs of its own
