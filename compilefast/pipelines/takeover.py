"""Take over all that a pipeline holds, now and after the user swaps a component; and hand it back."""

import logging
import weakref
from typing import Any

from torch import nn

from compilefast.counters import log
from compilefast.engines.accelerator import accelerator_of, install, uninstall
from compilefast.options import Options
from compilefast.pipelines import control_image, hook_search, host_timesteps, image_conversion
from compilefast.pipelines.components import Part, find_parts, is_pipeline, pipelines_in
from compilefast.pipelines.ranks import join_ranks, options_for
from compilefast.pipelines.roles import role_of
from compilefast.pipelines.stand_in import StandIn
from compilefast.torch_internals import is_torch_compiled

TORCH_COMPILED = "it is compiled by torch.compile"
# For these, as for a lone model, `compile` promises an error. Any other is left to torch.compile.
_NEVER_TORCH_COMPILED = ("text_encoder", "text_encoder_2", "unet", "controlnet", "vae")


def take_over(target: Any, options: Options) -> None:
    parts = find_parts(target)
    _check(target, parts, options)
    join_ranks(target, parts, options)
    for part in parts:
        existing = accelerator_of(part.module)
        if existing is None or existing.options != options_for(part, options, is_pipeline(target)):
            uninstall(part.module)
            _install(part, options, is_pipeline(target))
    for pipe in pipelines_in(target).values():
        _look_after(pipe, options)


def hand_back(target: Any) -> None:
    for part in find_parts(target):
        uninstall(part.module)
    for pipe in pipelines_in(target).values():
        _look_after(pipe, None)


def was_taken_over(pipe: Any, parts: list[Part]) -> bool:
    """Whether `compile` was given this pipeline, or one that it was copied or built from."""
    roles = (found.role for part in parts if (found := accelerator_of(part.module)))
    is_derived = is_pipeline(pipe) and any(getattr(role, "came_with_pipeline", False) for role in roles)
    return is_derived or _ProgressBar.found_on(pipe) is not None


class _ProgressBar(StandIn):
    """Every pipeline asks for one just before its loop, which is the moment to look for new components."""

    method = "progress_bar"

    def __init__(self, pipe: Any, options: Options) -> None:
        super().__init__(weakref.ref(pipe))  # so that deleting the pipeline frees it at once
        self._options = options
        # One of these that is not compiled any more was restored, and is meant to stay so.
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet(part.module for part in find_parts(pipe))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pipe = self.owner()
        hook_search.end_on(pipe)
        for part in find_parts(pipe):
            if part.module not in self._seen:
                self._seen.add(part.module)
                if accelerator_of(part.module) is None:
                    _install(part, self._options, came_with_pipeline=True)
                _follow_scheduler(pipe, part, self._options)
        return type(pipe).progress_bar(pipe, *args, **kwargs)


def _check(target: Any, parts: list[Part], options: Options) -> None:
    if not parts:
        raise ValueError(f"{type(target).__name__} holds no torch.nn.Module")
    for part in parts:
        is_refused = part.component in _NEVER_TORCH_COMPILED or not is_pipeline(target)
        if is_refused and is_torch_compiled(part.module):
            raise ValueError(f"{part.name} is already compiled by torch.compile; pass the original module")
    roles = list(map(role_of, parts))
    if options.precision == "fp8" and not any(role.timestep for role in roles):
        raise ValueError("precision='fp8' needs a UNet or a ControlNet, or a diffusion transformer")
    if options.step_cache > 1 and not any(role.is_unet for role in roles):
        raise ValueError(
            "step_cache needs a UNet. For a transformer, use one of diffusers' own caches, as in "
            "pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())"
        )


def _install(part: Part, options: Options, came_with_pipeline: bool) -> None:
    if is_torch_compiled(part.module):
        log(logging.WARNING, f"{part.name} is left alone: {TORCH_COMPILED}")
    else:
        own = options_for(part, options, came_with_pipeline)
        install(part.module, part.name, own, role_of(part, came_with_pipeline))


def _look_after(pipe: Any, options: Options | None) -> None:
    """The work around the models. Without `options`, it goes back to the pipeline's own methods."""
    converts = options is not None and "image_conversion" not in options.disable
    for feature in (control_image, image_conversion):
        (feature.install_on if converts else feature.remove_from)(pipe)
    steps = options is not None and "host_timesteps" not in options.disable
    (host_timesteps.install_on if steps else host_timesteps.remove_from)(getattr(pipe, "scheduler", None))
    searches = options is not None and options.engine == "fused" and "hook_search" not in options.disable
    (hook_search.install_on if searches else hook_search.remove_from)(pipe)
    _ProgressBar.remove_from(pipe)
    if options is not None:
        for part in find_parts(pipe):
            _follow_scheduler(pipe, part, options)
        if _ProgressBar.fits(pipe):
            _ProgressBar(pipe, options).install()


def _follow_scheduler(pipe: Any, part: Part, options: Options) -> None:
    accelerator = accelerator_of(part.module)
    if accelerator and accelerator.role.timestep and "host_timesteps" not in options.disable:
        with accelerator.lock():
            accelerator.listeners[pipe] = _expect_step


def _expect_step(pipe: Any, timestep: Any) -> None:
    host_timesteps.expect_step(getattr(pipe, "scheduler", None), timestep)
