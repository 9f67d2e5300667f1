"""A transformer's repeated blocks, which stock compiles and the fp32 reference converts one at a time."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def repeated_blocks(transformer: nn.Module) -> list[nn.Module]:
    """Those that diffusers would compile. Some classes name them only as what a device map must not split."""
    names = getattr(transformer, "_repeated_blocks", None) or getattr(transformer, "_no_split_modules", None)
    stacks = (layer for layer in transformer.modules() if isinstance(layer, nn.ModuleList))
    return [block for stack in stacks for block in stack if type(block).__name__ in (names or ())]


def convert_to_fp32(transformer: nn.Module) -> None:
    """A block is in fp32 only while it runs, since the largest models would not fit a card."""
    narrow: set[nn.Parameter] = set()
    for block in repeated_blocks(transformer):
        narrow.update(block.parameters())
        # No hook, so that it runs within whatever offloading puts around the block later.
        block.forward = functools.partial(_widened, block, block.forward)
    for tensor in (*transformer.parameters(), *transformer.buffers()):
        if tensor not in narrow and tensor.is_floating_point():
            tensor.data = tensor.data.float()


def _widened(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    narrow = {weight: weight.data for weight in block.parameters()}
    for weight, data in narrow.items():
        weight.data = data.float()
    output = forward(*args, **kwargs)
    for weight, data in narrow.items():
        weight.data = data
    return output
