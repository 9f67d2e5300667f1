"""A transformer's repeated blocks, which stock compiles and the fp32 reference converts one at a time."""

from typing import Any

import torch
from torch import nn


def repeated_blocks(transformer: nn.Module) -> list[nn.Module]:
    """Those that diffusers would compile. Some classes name them only as what a device map must not split."""
    names = getattr(transformer, "_repeated_blocks", None) or getattr(transformer, "_no_split_modules", None)
    stacks = (layer for layer in transformer.modules() if isinstance(layer, nn.ModuleList))
    return [block for stack in stacks for block in stack if type(block).__name__ in (names or ())]


def convert_to_fp32(transformer: nn.Module) -> None:
    """A block is in fp32 only while it runs, since the largest models would not fit a card."""
    narrow: dict[nn.Parameter, torch.Tensor] = {}

    def widen(block: nn.Module, *_: Any) -> None:
        for weight in block.parameters():
            weight.data = narrow[weight].float()

    def put_back(block: nn.Module, *_: Any) -> None:
        for weight in block.parameters():
            weight.data = narrow[weight]

    for block in repeated_blocks(transformer):
        narrow |= {weight: weight.data for weight in block.parameters()}
        block.register_forward_pre_hook(widen)
        block.register_forward_hook(put_back)
    for tensor in (*transformer.parameters(), *transformer.buffers()):
        if tensor not in narrow and tensor.is_floating_point():
            tensor.data = tensor.data.float()
