"""The cheapest call that takes every component of a pipeline through the shapes of a request."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image

from compilefast.pipelines.components import find_parts, is_modular, pipelines_in

_USUAL_SIZE = 512


def warmup_arguments(pipe: Any, size: tuple[int, int] | None, given: dict[str, Any]) -> dict[str, Any]:
    accepted = _parameters(pipe)
    if size and "height" not in accepted and "image" not in accepted:
        raise ValueError(f"{type(pipe).__name__} makes images of one size only; call warmup without sizes")
    height, width = size or _default_size(pipe, accepted)
    height, width = given.get("height", height), given.get("width", width)
    picture = Image.new("RGB", (width, height), "gray")
    guides = getattr(pipe, "controlnet", None) or getattr(pipe, "adapter", None)
    several = getattr(guides, "nets", None) or getattr(guides, "adapters", None)
    control = [picture] * len(several) if several else picture
    candidates: dict[str, Any] = {
        "control_image": control,
        "mask_image": Image.new("L", (width, height), "white"),
        "strength": 1.0,
        "generator": torch.Generator().manual_seed(0),  # not the caller's random numbers
        **{name: 2 for name in accepted if name.endswith("num_inference_steps")},
    }
    if not any(name.startswith("prompt_embeds") for name in given):
        candidates["prompt"] = "warm-up"
    if guides is not None or _needs_image(pipe, accepted):
        candidates["image"] = picture if "control_image" in accepted else control
    if size or "image" in candidates or "control_image" in accepted:
        candidates |= {"height": height, "width": width}
    if "class_labels" in accepted and accepted["class_labels"].default is inspect.Parameter.empty:
        candidates["class_labels"] = [0]
    return {name: value for name, value in candidates.items() if name in accepted} | given


@contextmanager
def progress_bars_hidden(target: Any) -> Iterator[None]:
    pipes = [
        pipe for pipe in pipelines_in(target).values() if not is_modular(pipe)
    ]  # its blocks have the bars
    configs = [(pipe, getattr(pipe, "_progress_bar_config", {})) for pipe in pipes]
    try:
        for pipe, _ in configs:
            pipe.set_progress_bar_config(disable=True)
        yield
    finally:
        for pipe, config in configs:
            pipe.set_progress_bar_config(**config)


def _parameters(pipe: Any) -> Mapping[str, inspect.Parameter]:
    if not is_modular(pipe):
        return inspect.signature(pipe.__call__).parameters
    # It chooses its blocks by the pictures that it is given, so those are left to the caller.
    return {
        name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in pipe.default_call_parameters.items()
        if name not in (None, "image", "control_image", "mask_image", "strength")
    }


def _needs_image(pipe: Any, accepted: Any) -> bool:
    """Some text-to-image pipelines take a picture too, which gives their models other shapes."""
    from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING as TEXT_TO_IMAGE

    return "image" in accepted and ("strength" in accepted or type(pipe) not in TEXT_TO_IMAGE.values())


def _default_size(pipe: Any, accepted: Any) -> tuple[int, int]:
    defaults = [accepted[name].default for name in ("height", "width") if name in accepted]
    if len(defaults) == 2 and all(isinstance(side, int) for side in defaults):
        return defaults[0], defaults[1]
    configs = (getattr(part.module, "config", None) for part in find_parts(pipe) if not part.path)
    sides = [getattr(pipe, "default_sample_size", None), *(getattr(c, "sample_size", None) for c in configs)]
    side: Any = next(filter(None, sides), None)
    if side is None:
        return _USUAL_SIZE, _USUAL_SIZE
    height, width = (side, side) if isinstance(side, int) else side[-2:]
    scale = getattr(pipe, "vae_scale_factor", None) or getattr(pipe, "vae_scale_factor_spatial", 1)
    return height * scale, width * scale
