"""Convolution weights in NHWC order, in place, as the inductor engine's recipe has them.

safetensors refuses such tensors, so `state_dict()` puts them back, and the next call converts again.
"""

from typing import Any

import torch
from torch import Tensor, nn

from compilefast.guard.walk import OWN_ATTRIBUTE
from compilefast.torch_internals import owns_storage_alone, remove_state_dict_pre_hook

_CONVERTED = f"{OWN_ATTRIBUTE}_nhwc"  # marks a layer whose weight was contiguous before


def to_channels_last(module: nn.Module) -> None:
    for layer in module.modules():
        weight = getattr(layer, "weight", None) if isinstance(layer, nn.Conv2d) else None
        if type(weight) is not nn.Parameter or weight.is_contiguous(memory_format=torch.channels_last):
            continue
        # Whoever else holds this memory, a state dict for one, may yet write to the weight through it.
        if weight.is_contiguous() and owns_storage_alone(weight):
            _lay_out(weight, torch.channels_last)
            if _CONVERTED not in vars(layer):
                vars(layer)[_CONVERTED] = True
                layer.register_state_dict_pre_hook(_make_contiguous)


def restore_layout(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and vars(layer).pop(_CONVERTED, False):
            _make_contiguous(layer)
            remove_state_dict_pre_hook(layer, _make_contiguous)


def _make_contiguous(layer: nn.Module, *_: Any) -> None:
    for weight in layer.parameters(recurse=False):
        if not weight.is_contiguous():
            _lay_out(weight, torch.contiguous_format)


def _lay_out(weight: Tensor, layout: torch.memory_format) -> None:
    with torch.inference_mode(weight.is_inference()):
        weight.data = weight.data.contiguous(memory_format=layout)
