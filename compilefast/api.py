"""The public functions."""

import gc
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from rich.progress import track
from rich.table import Table

from compilefast.counters import Stats
from compilefast.errors import Unsettled
from compilefast.explanation import explanation_table
from compilefast.options import parse_options
from compilefast.parallel.degrees import Parallel
from compilefast.pipelines.components import is_pipeline
from compilefast.pipelines.forecast import expect_first_call
from compilefast.pipelines.reports import component_reports, stats_of
from compilefast.pipelines.takeover import hand_back, take_over
from compilefast.pipelines.warmup import progress_bars_hidden, warmup_arguments

__all__ = ["Parallel", "Stats", "compile", "component_reports", "explain", "restore", "stats", "warmup"]

Target = TypeVar("Target")
_MOST_REPEATS = 4


def compile(target: Target, **options: Any) -> Target:
    """Accelerate a diffusers pipeline or one model in place, and return it.

    The work happens at the first call of each component. Options: `engine`, `cuda_graphs`,
    `precision`, `disable`, `max_graphs`, `strict`, `trust`, `step_cache`, `parallel` and `inductor_config`.
    """
    take_over(target, parse_options(options))
    expect_first_call(target)
    return target


def restore(target: Target) -> Target:
    """Undo `compile`, release its memory, and return `target`."""
    hand_back(target)
    gc.collect()
    torch.cuda.empty_cache()
    return target


def warmup(pipe: Target, sizes: Iterable[tuple[int, int]] | None = None, **call_arguments: Any) -> Target:
    """Prepare a pipeline for each (height, width), or for its default size, and return it.

    Further arguments go to the pipeline: give those that change shapes, as `num_images_per_prompt` does.
    """
    if not is_pipeline(pipe):
        raise TypeError(f"warmup expects a diffusers pipeline, not {type(pipe).__name__}")
    wanted: list[Any] = [None] if sizes is None else [_checked_size(size) for size in sizes]
    calls = [warmup_arguments(pipe, size, call_arguments) for size in wanted]
    with progress_bars_hidden(pipe):
        before = _unsettled_calls(pipe)
        for arguments in track(calls, description="Warming up"):
            pipe(**arguments)  # type: ignore[operator]
        # A model that filled a cache, or has to be split, is recorded only at its next call.
        for _ in range(_MOST_REPEATS if _unsettled_calls(pipe) > before else 0):
            before = _unsettled_calls(pipe) + stats(pipe).compiles
            for arguments in calls:
                pipe(**arguments)  # type: ignore[operator]
            if _unsettled_calls(pipe) + stats(pipe).compiles == before:
                break
    return pipe


def stats(target: Any) -> Stats:
    """Counts since `compile`, summed over the components. Its `components` has each one's own."""
    return stats_of(target)


def explain(target: Any) -> Table:
    """Per component: what was fused, what fell back and why. Show it with `rich.print`."""
    return explanation_table(component_reports(target))


def _unsettled_calls(pipe: Any) -> int:
    return sum(
        calls for reason, calls in stats(pipe).fallbacks.items() if reason.startswith(Unsettled.PREFIX)
    )


def _checked_size(size: Any) -> tuple[int, int]:
    is_pair = isinstance(size, tuple | list) and len(size) == 2
    if not is_pair or not all(isinstance(side, int) and side > 0 and side % 8 == 0 for side in size):
        raise ValueError(f"sizes must be (height, width) pairs of positive multiples of 8, not {size!r}")
    return size[0], size[1]
