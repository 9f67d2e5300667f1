"""Configurations of the published transformers and their VAEs, and tiny ones with the same kinds of layer."""

from compilefast.bench.models import architectures
from compilefast.bench.models.architectures import TINY_TEXT_WIDTH, Config

_SD3_LATENTS = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_FLUX_VAE = _SD3_LATENTS | {"scaling_factor": 0.3611, "shift_factor": 0.1159}
_SD3_VAE = _SD3_LATENTS | {"scaling_factor": 1.5305, "shift_factor": 0.0609}

# Keys that are left out keep diffusers' defaults.
FULL: dict[str, Config] = {
    "flux": {"guidance_embeds": True},
    "flux-schnell": {},
    "sd35-medium": {
        "num_layers": 24,
        "num_attention_heads": 24,
        "caption_projection_dim": 1536,
        "pos_embed_max_size": 384,
        "qk_norm": "rms_norm",
        "dual_attention_layers": tuple(range(13)),
    },
    "pixart": {"caption_channels": 4096, "use_additional_conditions": False, "interpolation_scale": 2},
    "wan": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "qwen-image": {},
    "z-image": {},
    "vae-flux": architectures.FULL["vae"] | _FLUX_VAE,
    "vae-sd3": architectures.FULL["vae"] | _SD3_VAE,
    "vae-sdxl": architectures.FULL["vae"] | {"scaling_factor": 0.13025},
    "vae-wan": {},
    "vae-qwen": {},
}

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_JOINT = _HEADS | {"joint_attention_dim": TINY_TEXT_WIDTH}
_POOLED = {"pooled_projection_dim": TINY_TEXT_WIDTH}
_ROPE = {"axes_dims_rope": (4, 6, 6)}
_FLUX = _JOINT | _POOLED | _ROPE | {"num_single_layers": 2}
_SHRUNK: dict[str, Config] = {
    "flux": _FLUX,
    "flux-schnell": _FLUX,
    # Its last block, and those with a second attention, are kinds of their own.
    "sd35-medium": _JOINT
    | _POOLED
    | {
        "num_layers": 3,
        "dual_attention_layers": (0,),
        "pos_embed_max_size": 128,
        "caption_projection_dim": 32,
    },
    "pixart": _HEADS | {"cross_attention_dim": 32, "caption_channels": TINY_TEXT_WIDTH},
    "wan": _HEADS | {"ffn_dim": 64, "text_dim": TINY_TEXT_WIDTH},
    "qwen-image": _JOINT | _ROPE,
    "z-image": {"dim": 32, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    | {"cap_feat_dim": TINY_TEXT_WIDTH, "axes_dims": [4, 6, 6]},
    **dict.fromkeys(("vae-flux", "vae-sd3", "vae-sdxl"), architectures.TINY["vae"]),
    **dict.fromkeys(("vae-wan", "vae-qwen"), {"base_dim": 8, "num_res_blocks": 1}),  # noqa: RUF024
}
TINY = {name: config | _SHRUNK[name] for name, config in FULL.items()}

CLASSES = {
    "flux": "FluxTransformer2DModel",
    "flux-schnell": "FluxTransformer2DModel",
    "sd35-medium": "SD3Transformer2DModel",
    "pixart": "PixArtTransformer2DModel",
    "wan": "WanTransformer3DModel",
    "qwen-image": "QwenImageTransformer2DModel",
    "z-image": "ZImageTransformer2DModel",
    **dict.fromkeys(("vae-flux", "vae-sd3", "vae-sdxl"), "AutoencoderKL"),
    "vae-wan": "AutoencoderKLWan",
    "vae-qwen": "AutoencoderKLQwenImage",
}
