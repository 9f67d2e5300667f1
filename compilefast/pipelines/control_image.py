"""Send a ControlNet's picture to the device as bytes. As floats on the host it is copied five times."""

import weakref
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from compilefast.pipelines.components import is_diffusers_own
from compilefast.pipelines.stand_in import StandIn

_CONTROL_PIPELINES = ("StableDiffusionControlNetPipeline", "StableDiffusionXLControlNetPipeline")


class _PrepareImage(StandIn):
    """Stands in for a pipeline's `prepare_image`, and gives the same bits."""

    method = "prepare_image"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pipe = self.owner()
        processor = _processor_of(pipe)
        if processor and isinstance(kwargs.get("image"), Image.Image):
            height, width = processor.get_default_height_width(
                kwargs["image"], kwargs.get("height"), kwargs.get("width")
            )
            picture = processor.convert_to_rgb(processor.resize(kwargs["image"], height, width))
            kwargs["image"] = _as_floats(picture, kwargs.get("device"))
        return type(pipe).prepare_image(pipe, *args, **kwargs)


def install_on(pipe: Any) -> None:
    if _processor_of(pipe) and _PrepareImage.fits(pipe):
        _PrepareImage(weakref.ref(pipe)).install()  # so that deleting the pipeline frees it at once


def remove_from(pipe: Any) -> None:
    _PrepareImage.remove_from(pipe)


def _processor_of(pipe: Any) -> Any | None:
    """What prepares the ControlNet's picture, if it only resizes it and makes RGB floats of it."""
    if not is_diffusers_own(pipe, *_CONTROL_PIPELINES):
        return None
    processor = pipe.control_image_processor
    if not is_diffusers_own(processor, "VaeImageProcessor") or any(map(callable, vars(processor).values())):
        return None
    config = processor.config
    is_plain = config.do_resize and config.do_convert_rgb and not (config.do_normalize or config.do_binarize)
    return processor if is_plain else None


def _as_floats(picture: Image.Image, device: Any) -> Tensor:
    pixels = torch.from_numpy(np.array(picture)).to(device).permute(2, 0, 1)[None].float()
    # Given a number, CUDA multiplies by its reciprocal, which rounds some levels the other way.
    return pixels / pixels.new_full((), 255)
