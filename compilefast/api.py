"""The public functions."""

import gc
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from rich.progress import track
from rich.table import Table
from torch import nn

from compilefast.components import (
    find_components,
    image_processor_of,
    is_pipeline,
    progress_bar_hidden,
    role_of,
    warmup_arguments,
)
from compilefast.counters import ComponentReport, Stats, total
from compilefast.engines import control_image, host_timesteps
from compilefast.engines.accelerator import accelerator_of, install, uninstall
from compilefast.engines.image_conversion import convert_on_device, convert_on_host
from compilefast.explanation import explanation_table
from compilefast.options import parse_options
from compilefast.torch_internals import is_torch_compiled

Target = TypeVar("Target")


def compile(target: Target, **options: Any) -> Target:
    """Accelerate a diffusers pipeline or one model in place, and return it.

    The work happens at the first call of each component. Options: `engine`, `cuda_graphs`,
    `precision`, `disable`, `max_graphs`, `strict` and `inductor_config`.
    """
    parsed = parse_options(options)
    components = find_components(target)
    for name, module in components.items():
        if is_torch_compiled(module) and not accelerator_of(module):
            raise ValueError(f"{name} is already compiled by torch.compile; pass the original module")
    if parsed.precision == "fp8" and not any(role_of(module).timestep for module in components.values()):
        raise ValueError("precision='fp8' needs a UNet or a ControlNet")
    for name, module in components.items():
        existing = accelerator_of(module)
        if existing is None or existing.options != parsed:
            uninstall(module)
            install(module, name, parsed)
    if is_pipeline(target):
        _look_after_images(target, "image_conversion" not in parsed.disable)
        _look_after_scheduler(target, components.values(), "host_timesteps" not in parsed.disable)
    return target


def restore(target: Target) -> Target:
    """Undo `compile`, release its memory, and return `target`."""
    for module in find_components(target).values():
        uninstall(module)
    _look_after_images(target, wanted=False)
    host_timesteps.remove_from(getattr(target, "scheduler", None))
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
    calls = [warmup_arguments(pipe, size) | call_arguments for size in wanted]
    with progress_bar_hidden(pipe):
        for arguments in track(calls, description="Warming up"):
            pipe(**arguments)  # type: ignore[operator]
    return pipe


def stats(target: Any) -> Stats:
    """Counts since `compile`, summed over the components."""
    return total(report.stats for report in component_reports(target))


def explain(target: Any) -> Table:
    """Per component: what was fused, what fell back and why. Show it with `rich.print`."""
    return explanation_table(component_reports(target))


def component_reports(target: Any) -> list[ComponentReport]:
    return [
        ComponentReport(name, found.options.engine, found.counters.stats(), dict(found.counters.step_ops))
        for name, module in find_components(target).items()
        if (found := accelerator_of(module))
    ]


def _look_after_images(pipe: Any, wanted: bool) -> None:
    (control_image.install_on if wanted else control_image.remove_from)(pipe)
    if processor := image_processor_of(pipe):
        (convert_on_device if wanted else convert_on_host)(processor)


def _look_after_scheduler(pipe: Any, modules: Iterable[nn.Module], wanted: bool) -> None:
    (host_timesteps.install_on if wanted else host_timesteps.remove_from)(getattr(pipe, "scheduler", None))
    for accelerator in filter(None, map(accelerator_of, modules if wanted else ())):
        with accelerator.lock:
            accelerator.pipelines.add(pipe)


def _checked_size(size: Any) -> tuple[int, int]:
    is_pair = isinstance(size, tuple | list) and len(size) == 2
    if not is_pair or not all(isinstance(side, int) and side > 0 and side % 8 == 0 for side in size):
        raise ValueError(f"sizes must be (height, width) pairs of positive multiples of 8, not {size!r}")
    return size[0], size[1]
