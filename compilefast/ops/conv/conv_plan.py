"""How a convolution is tiled and split, or that cuDNN does it: whichever a model of their times favours.

What decides is how full the last wave of programs is. Times are microseconds, fitted on an H100 SXM.
"""

import functools
import math
from typing import NamedTuple

from compilefast.ops.operands import cdiv

STEP_BYTES = 128  # of one pixel, and of one row of weights
MAX_SPLIT = 16
MIN_PART_STEPS = 4
MAX_SPLIT_WAVES = 6  # After more waves than this, the programs are too far out of step for a split to gain.
_WEIGHT_BYTES_PER_US = 3e6


class Tile(NamedTuple):
    images: int
    side: int
    main: int  # channels
    rest: int
    stages: int
    step_time: float  # with few programs running; a full wave contends for L2
    full_step_time: float
    fixed_time: float  # to fill the pipeline, and to finish

    @property
    def pixels(self) -> int:
        return self.images * self.side**2

    @property
    def channels(self) -> int:
        return self.main + self.rest


# Boxes of two images fit guidance on small maps.
TILES = (
    Tile(1, 16, 128, 0, 4, 0.56, 0.64, 7.0),
    Tile(2, 8, 128, 0, 6, 0.28, 0.45, 5.0),
    Tile(2, 8, 256, 64, 4, 0.75, 0.85, 8.0),
)


class Problem(NamedTuple):
    images: int
    height: int
    width: int
    outputs: int
    phases: int
    steps: int
    has_shortcut: bool = False


class Plan(NamedTuple):
    tile: Tile
    whole_tiles: int
    split_tiles: int
    split: int


def tiles_for(outputs: int) -> list[Tile]:
    """Those that some size may take."""
    return [tile for tile in TILES if not tile.rest or outputs % tile.channels == 0]


def tile_count(problem: Problem, tile: Tile) -> int:
    squares = cdiv(problem.height, tile.side) * cdiv(problem.width, tile.side) * problem.phases
    return cdiv(problem.images, tile.images) * squares * cdiv(problem.outputs, tile.channels)


def plans(problem: Problem, multiprocessors: int, tile: Tile) -> list[Plan]:
    """Every tile whole, or those of the last wave split so as to fill more of it."""
    tiles = tile_count(problem, tile)
    last = tiles % multiprocessors if tiles < MAX_SPLIT_WAVES * multiprocessors else 0
    most = min(multiprocessors // last, problem.steps // MIN_PART_STEPS, MAX_SPLIT) if last else 1
    return [Plan(tile, tiles, 0, 1), *(Plan(tile, tiles - last, last, split) for split in range(2, most + 1))]


@functools.lru_cache(maxsize=4096)
def choose_plan(problem: Problem, multiprocessors: int, or_cudnn: bool) -> Plan | None:
    candidates = [
        plan for tile in tiles_for(problem.outputs) for plan in plans(problem, multiprocessors, tile)
    ]
    best = min(candidates, key=lambda plan: kernel_time(problem, multiprocessors, plan))
    is_slower = kernel_time(problem, multiprocessors, best) > cudnn_time(problem, multiprocessors)
    return None if or_cudnn and is_slower else best


def kernel_time(problem: Problem, multiprocessors: int, plan: Plan) -> float:
    tile, slots = plan.tile, plan.split_tiles * plan.split
    # TMA is slower where it fills in zeros: for absent channels in a full wave, and for absent pixels
    # wherever the product is too small to hide that.
    contention = (tile.full_step_time - tile.step_time) * (2.3 if problem.outputs % tile.channels else 1.0)
    boxes = tile_count(problem, tile) // cdiv(problem.outputs, tile.channels) // problem.phases
    empty = 0.0 if tile.rest else 1 - problem.images * problem.height * problem.width / (boxes * tile.pixels)

    def loop_time(programs: int, steps: int) -> float:
        return steps * (tile.step_time + contention * (programs / multiprocessors) ** 4) * (1 + empty**2)

    full_waves, left = divmod(plan.whole_tiles, multiprocessors)
    loops = full_waves * loop_time(multiprocessors, problem.steps)
    fixed = full_waves * tile.fixed_time
    if left or slots:
        loops += loop_time(left or slots, cdiv(problem.steps, plan.split))
        fixed += tile.fixed_time
    if slots:
        fixed += 3.0 + 1.5e-6 * slots * tile.channels * tile.pixels
    weight_bytes = problem.steps * STEP_BYTES * problem.outputs * problem.phases
    return max(loops, weight_bytes / _WEIGHT_BYTES_PER_US) + fixed


def cudnn_time(problem: Problem, multiprocessors: int) -> float:
    """With cuBLAS's shortcut, the interleaving of phases, and the pass that adds and measures."""
    border = problem.phases > 1
    pixels = problem.images * (problem.height + border) * (problem.width + border)
    elements = pixels * problem.outputs * problem.phases
    channels, step_time, fixed_time = (160, 0.43, 12.0) if problem.outputs % 160 == 0 else (128, 0.345, 8.5)
    waves = elements / (multiprocessors * 128 * channels)
    # Below a wave it takes smaller tiles, which are less efficient, and less still where they do not fit.
    misfit = 1.3 if pixels % 128 else 1.0
    smaller = (cost * misfit for most, cost in ((0.07, 0.18), (0.25, 0.29), (0.5, 0.6)) if waves <= most)
    convolution = problem.steps * step_time * next(smaller, math.ceil(waves)) + fixed_time
    return convolution + 9.0 * problem.has_shortcut + 1.7e-6 * elements * (1 + border)
