"""Configurations of the published checkpoints, and tiny ones with the same kinds of layer."""

from typing import Any

Config = dict[str, Any]

TINY_TEXT_WIDTH = 32


def _unet(layout: str, channels: tuple[int, ...], heads: Any, context: int, **other: Any) -> Config:
    """`layout` spells the down path: X for a cross-attention block, P for a plain one."""
    prefixes = ["CrossAttn" if letter == "X" else "" for letter in layout]
    return other | {
        "down_block_types": tuple(f"{prefix}DownBlock2D" for prefix in prefixes),
        "up_block_types": tuple(f"{prefix}UpBlock2D" for prefix in reversed(prefixes)),
        "block_out_channels": channels,
        "attention_head_dim": heads,
        "cross_attention_dim": context,
    }


def _tiny_unet(layout: str, context: int = TINY_TEXT_WIDTH, **other: Any) -> Config:
    # Several channels a group: with one, GroupNorm would cancel every bias and time embedding.
    sizes = {"sample_size": 8, "layers_per_block": 1, "norm_num_groups": 8}
    return _unet(layout, (32, 64, 64), 2, context, **sizes, **other)


def _xl(time_width: int, time_ids: int, text_width: int) -> Config:
    return {
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": time_width,
        "projection_class_embeddings_input_dim": time_ids * time_width + text_width,
    }


def _clip(width: int, layers: int, heads: int, activation: str) -> Config:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "projection_dim": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "hidden_act": activation,
        "vocab_size": 49408,
        "max_position_embeddings": 77,
    }


def _vae(channels: tuple[int, ...], layers: int, groups: int) -> Config:
    return {
        "block_out_channels": channels,
        "layers_per_block": layers,
        "norm_num_groups": groups,
        "down_block_types": ("DownEncoderBlock2D",) * len(channels),
        "up_block_types": ("UpDecoderBlock2D",) * len(channels),
    }


def _controlnet(unet: Config, embedding_channels: tuple[int, ...]) -> Config:
    """A ControlNet is the UNet's encoder, with an embedding for the control image."""
    encoder = {key: value for key, value in unet.items() if key not in ("up_block_types", "sample_size")}
    return encoder | {"conditioning_embedding_out_channels": embedding_channels}


_SD_CHANNELS = (320, 640, 1280, 1280)
_SD21 = {"use_linear_projection": True, "upcast_attention": True}

FULL: dict[str, Config] = {
    "unet-sd15": _unet("XXXP", _SD_CHANNELS, 8, 768, sample_size=64),
    "unet-sd21": _unet("XXXP", _SD_CHANNELS, (5, 10, 20, 20), 1024, sample_size=96, **_SD21),
    "unet-sdxl": _unet("PXX", (320, 640, 1280), (5, 10, 20), 2048, sample_size=128)
    | _xl(256, 6, 1280)
    | {"transformer_layers_per_block": (1, 2, 10)},
    "unet-refiner": _unet("PXXP", (384, 768, 1536, 1536), (6, 12, 24, 24), 1280, sample_size=128)
    | _xl(256, 5, 1280)
    | {"transformer_layers_per_block": 4},
    "clip-l": _clip(768, 12, 12, "quick_gelu"),
    "clip-h": _clip(1024, 23, 16, "gelu"),
    "clip-g": _clip(1280, 32, 20, "gelu"),
    "vae": _vae((128, 256, 512, 512), 2, 32),
}
FULL["controlnet"] = _controlnet(FULL["unet-sd15"], (16, 32, 96, 256))
FULL["union"] = _controlnet(FULL["unet-sdxl"], (16, 32, 96, 256))

TINY: dict[str, Config] = {
    "unet-sd15": _tiny_unet("XPP"),
    "unet-sd21": _tiny_unet("XPP", **_SD21),
    "unet-sdxl": _tiny_unet("PXP", 2 * TINY_TEXT_WIDTH, **_xl(8, 6, TINY_TEXT_WIDTH)),
    "unet-refiner": _tiny_unet("PXP", **_xl(8, 5, TINY_TEXT_WIDTH)),
    "clip-l": _clip(TINY_TEXT_WIDTH, 2, 2, "quick_gelu") | {"vocab_size": 256},
    "clip-h": _clip(TINY_TEXT_WIDTH, 2, 2, "gelu") | {"vocab_size": 256},
    "clip-g": _clip(TINY_TEXT_WIDTH, 2, 2, "gelu") | {"vocab_size": 256},
    "vae": _vae((16, 16, 32, 32), 1, 4),
}
TINY["controlnet"] = _controlnet(TINY["unet-sd15"], (8, 8, 16, 16))
TINY["union"] = _controlnet(TINY["unet-sdxl"], (8, 8, 16, 16)) | {
    "num_trans_channel": 32,
    "num_proj_channel": 32,
}

# diffusers' classes. The others are text encoders.
CLASSES = {name: "UNet2DConditionModel" for name in FULL if name.startswith("unet")}
CLASSES |= {"controlnet": "ControlNetModel", "union": "ControlNetUnionModel", "vae": "AutoencoderKL"}

NOISE_SCHEDULE: Config = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "num_train_timesteps": 1000,
    "steps_offset": 1,
    "timestep_spacing": "leading",
    "clip_sample": False,
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
}
