"""A seeded random IP-Adapter of the plain kind, and the image embeddings to call it with."""

from typing import Any

import torch

TOKENS = 4


def load_into(pipe: Any, tiny: bool) -> None:
    unet, context = pipe.unet, pipe.unet.config.cross_attention_dim
    generator = torch.Generator("cpu" if unet.device.type == "meta" else unet.device).manual_seed(0)

    def drawn(*shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=generator, device=unet.device)
        return (values / shape[-1] ** 0.5).to(unet.dtype)

    # Its checkpoints number the attention layers in this order, and every second one is a cross-attention.
    layers = [unet.get_submodule(name.removesuffix(".processor")) for name in unet.attn_processors]
    attention = {
        f"{index}.to_{part}_ip.weight": drawn(layers[index].to_k.out_features, context)
        for index in range(1, len(layers), 2)
        for part in "kv"
    }
    projection = {"proj.weight": drawn(TOKENS * context, _width(tiny)), "proj.bias": drawn(TOKENS * context)}
    projection |= {"norm.weight": 1 + drawn(context), "norm.bias": drawn(context)}
    weights = {"image_proj": projection, "ip_adapter": attention}
    pipe.load_ip_adapter(weights, subfolder="", weight_name="", image_encoder_folder=None)


def embeddings(seed: int, device: torch.device | str, dtype: torch.dtype, tiny: bool) -> list[torch.Tensor]:
    """Of one picture, after those that stand for no picture."""
    picture = torch.randn(1, 1, _width(tiny), generator=torch.Generator().manual_seed(seed))
    return [torch.cat([torch.zeros_like(picture), picture]).to(device, dtype)]


def _width(tiny: bool) -> int:
    return 16 if tiny else 1280
