"""Turn the decoded image into bytes where it lies. On the host that takes as long as the VAE does."""

from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from compilefast.pipelines.components import is_diffusers_own


class _Postprocess:
    """Stands in for `VaeImageProcessor.postprocess`, and gives the same bytes."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(
        self, image: Tensor, output_type: str = "pil", do_denormalize: list[bool] | None = None
    ) -> Any:
        processor = self._processor
        original = type(processor).postprocess
        # Outside [0, 1], NumPy and PyTorch cast differently.
        clamped = processor.config.do_normalize if do_denormalize is None else all(do_denormalize)
        is_rgb = isinstance(image, Tensor) and image.ndim == 4 and image.shape[1] == 3
        if output_type != "pil" or not clamped or not is_rgb:
            return original(processor, image, output_type, do_denormalize)
        scaled = original(processor, image, "pt", do_denormalize).float().mul_(255).round_()
        # Pillow keeps four bytes a pixel, and copies those three times as fast as it spreads out three.
        pixels = F.pad(scaled.permute(0, 2, 3, 1).to(torch.uint8), (0, 1), value=255).contiguous()
        size = pixels.shape[2], pixels.shape[1]
        return [Image.frombytes("RGB", size, rows.data, "raw", "RGBX") for rows in pixels.cpu().numpy()]


def install_on(pipe: Any) -> None:
    processor: Any = getattr(pipe, "image_processor", None)
    if is_diffusers_own(processor, "VaeImageProcessor"):  # and no variation on it
        vars(processor).setdefault("postprocess", _Postprocess(processor))


def remove_from(pipe: Any) -> None:
    processor: Any = getattr(pipe, "image_processor", None)
    if isinstance(getattr(processor, "postprocess", None), _Postprocess):
        del processor.postprocess
