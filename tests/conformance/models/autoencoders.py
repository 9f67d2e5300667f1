"""Autoencoders, through the `encode` and `decode` that pipelines call."""

from dataclasses import replace

from tests.conformance.building import of
from tests.conformance.inputs import BATCH, call
from tests.conformance.models.case import Case

# fmt: off
SD_BLOCKS = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2,
             "latent_channels": 4, "norm_num_groups": 4, "sample_size": 8}
SD_LIKE = SD_BLOCKS | {"block_out_channels": (8, 16), "layers_per_block": 1}
WAN_LIKE = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1,
            "latents_mean": [0.1] * 4, "latents_std": [1.5] * 4}
FOUR_LEVELS = {"block_out_channels": (8, 8, 8, 8), "latent_channels": 4, "layers_per_block": 1,
               "norm_num_groups": 2}

KL = of("AutoencoderKL", **SD_LIKE)
FLUX2_VAE = of("AutoencoderKLFlux2", **SD_LIKE)
VQ = of("VQModel", **SD_LIKE, num_vq_embeddings=16)
MOVQ = VQ.but(norm_type="spatial", block_out_channels=(64, 64), norm_num_groups=32)
TINY = of("AutoencoderTiny", encoder_block_out_channels=(8, 8), decoder_block_out_channels=(8, 8),
          num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1))
DC = of("AutoencoderDC", latent_channels=4, attention_head_dim=4,
        encoder_block_types=("ResBlock", "EfficientViTBlock"), encoder_block_out_channels=(8, 16),
        decoder_block_types=("ResBlock", "EfficientViTBlock"), decoder_block_out_channels=(8, 16),
        encoder_layers_per_block=(1, 1), decoder_layers_per_block=(1, 1),
        encoder_qkv_multiscales=((), (3,)), decoder_qkv_multiscales=((), (3,)))
ASYMMETRIC = of("AsymmetricAutoencoderKL", **SD_BLOCKS, down_block_out_channels=(8, 16),
                up_block_out_channels=(16, 32))
CONSISTENCY = of("ConsistencyDecoderVAE", encoder_block_out_channels=(8, 16), encoder_layers_per_block=1,
                 encoder_down_block_types=("DownEncoderBlock2D",) * 2, encoder_norm_num_groups=4,
                 decoder_block_out_channels=(8, 16), decoder_layers_per_block=1, decoder_norm_num_groups=4,
                 decoder_down_block_types=("ResnetDownsampleBlock2D",) * 2,
                 decoder_up_block_types=("ResnetUpsampleBlock2D",) * 2)
TEMPORAL = of("AutoencoderKLTemporalDecoder", down_block_types=("DownEncoderBlock2D",) * 2,
              block_out_channels=(64, 64))
WAN_VAE = of("AutoencoderKLWan", **WAN_LIKE)
QWEN_VAE = of("AutoencoderKLQwenImage", **WAN_LIKE)
COGVIDEOX_VAE = of("AutoencoderKLCogVideoX", **FOUR_LEVELS)
HUNYUAN_VAE = of("AutoencoderKLHunyuanVideo", **FOUR_LEVELS)
LTX_VAE = of("AutoencoderKLLTXVideo", latent_channels=4, block_out_channels=(8, 8), patch_size=2,
             decoder_block_out_channels=(8, 8), down_block_types=("LTXVideoDownBlock3D",) * 2,
             layers_per_block=(1, 1, 1), decoder_layers_per_block=(1, 1, 1),
             spatio_temporal_scaling=(True, False), decoder_spatio_temporal_scaling=(True, False),
             decoder_inject_noise=(False,) * 3, upsample_residual=(False,) * 2, upsample_factor=(1, 1))
MOCHI_VAE = of("AutoencoderKLMochi", encoder_block_out_channels=(64, 64), decoder_block_out_channels=(64, 64),
               latent_channels=4, layers_per_block=(1, 1, 1), temporal_expansions=(2,),
               spatial_expansions=(2,), add_attention_block=(False, True, True), latents_mean=(0.1,) * 4,
               latents_std=(1.5,) * 4)
COSMOS_VAE = of("AutoencoderKLCosmos", latent_channels=4, encoder_block_out_channels=(8, 8, 8),
                decode_block_out_channels=(8, 8, 8), num_layers=1)
OOBLECK = of("AutoencoderOobleck", encoder_hidden_size=8, downsampling_ratios=[2, 2],
             channel_multiples=[1, 2], decoder_channels=8, decoder_input_channels=4, sampling_rate=8)


def halves(model, pixels, latents, **details):
    return [Case(model, pixels, method="encode", **details), Case(model, latents, method="decode", **details)]


def of_images(model, zoom=1, **details):
    return halves(model, lambda d: call(d.image(3, 2 * zoom)), lambda d: call(d.image(zoom=zoom)), **details)


def of_videos(model, frames=9, latent_frames=3, **details):
    """Long enough for a causal model to work in several chunks, with its frame cache between them."""
    return halves(model, lambda d: call(d.video(3, frames, zoom=4, batch=1)),
                  lambda d: call(d.normal(1, 4, latent_frames, 2, d.side // 2)), **details)


def inpainted(d):
    return call(d.image(), image=d.image(3, zoom=2), mask=(d.image(1, zoom=2) > 0).float())


CASES = [
    *of_images(KL),
    *of_images(KL, zoom=2, variant="tiled", prepare=lambda vae: vae.enable_tiling()),
    *of_images(KL, variant="sliced", prepare=lambda vae: vae.enable_slicing()),
    *of_images(FLUX2_VAE),
    *of_images(TINY),
    *of_images(DC),
    *of_images(VQ),
    Case(MOVQ, lambda d: call(d.image(), force_not_quantize=True), "movq", "decode"),
    *of_images(CONSISTENCY),
    Case(ASYMMETRIC, inpainted, method="decode"),
    Case(TEMPORAL, lambda d: call(d.image(), num_frames=BATCH), method="decode"),
    *of_videos(WAN_VAE),
    *of_videos(WAN_VAE, 5, 2, variant="tiled", prepare=lambda vae: vae.enable_tiling(16, 16, 16, 16)),
    *of_videos(QWEN_VAE, 1, 1),
    *of_videos(of("AutoencoderKLMagvit", **FOUR_LEVELS), falls_back="each call changes the module"),
    *of_videos(COGVIDEOX_VAE, 17, 5),
    *of_videos(HUNYUAN_VAE, 5, 2),
    *of_videos(LTX_VAE),
    # This decoder draws noise from the default generator.
    replace(of_videos(LTX_VAE.but(decoder_inject_noise=(True,) * 3))[1], variant="noisy"),
    *of_videos(MOCHI_VAE, 3, 2),
    *of_videos(COSMOS_VAE, 9, 2),
    *halves(OOBLECK, lambda d: call(d.normal(BATCH, 2, 8 * d.side)),
            lambda d: call(d.normal(BATCH, 4, 2 * d.side)),
            falls_back="each call changes the module"),  # `weight_norm` sets the weight anew
]
