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
    # People patch a convolution to make images that tile.
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and not why_custom(
        [inner_convolution(layer)], ()
    ):
        return Mixing(-1 - len(layer.kernel_size), _window(layer))
    return Mixing(0)


def _window(layer: nn.Module) -> Window | None:
    if not isinstance(layer, nn.Conv2d) or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    return Window.of(layer.kernel_size[0], layer.stride[0], layer.padding[0], layer.dilation[0])
