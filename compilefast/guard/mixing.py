"""What a layer that holds its own weights mixes. No recording sees into it, so this goes by its class."""

from typing import Any

from torch import nn

from compilefast.graph.holes import Mixing, Window
from compilefast.guard.rules import why_custom
from compilefast.torch_internals import inner_convolution


def mixing_of(layer: Any) -> Mixing:
    """Quantisers derive their layers from PyTorch's. A norm that is derived may mix other dimensions."""
    if isinstance(layer, nn.Linear):
        return Mixing(-1)
    if type(layer).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        return Mixing(-len(layer.normalized_shape))
    if type(layer).forward is nn.GroupNorm.forward:
        return Mixing(1)
    if not isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return Mixing(0)
    is_patched = why_custom([inner_convolution(layer)], ())  # as people do to make images that tile
    return Mixing(0) if is_patched else Mixing(-1 - len(layer.kernel_size), _window(layer))


def _window(layer: nn.Module) -> Window | None:
    if not isinstance(layer, nn.Conv2d) or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    settings: Any = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    return Window.of(*(each if isinstance(each, int) else each[0] for each in settings))
