"""Transformers that denoise an image, called as their pipelines call them."""

import torch

from tests.conformance.building import of
from tests.conformance.inputs import BATCH, POOLED, TEXT, TOKENS, VOCABULARY, call
from tests.conformance.models.case import Case

# fmt: off
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
BLOCK = HEADS | {"in_channels": 4, "num_layers": 1}
TWO_STREAMS = BLOCK | {"num_single_layers": 1, "joint_attention_dim": TEXT, "axes_dims_rope": (4, 6, 6)}
COGVIEW = BLOCK | {"out_channels": 4, "text_embed_dim": TEXT, "time_embed_dim": 16, "condition_dim": 4,
                   "pos_embed_max_size": 8, "sample_size": 4}

FLUX = of("FluxTransformer2DModel", **TWO_STREAMS, pooled_projection_dim=POOLED, guidance_embeds=True)
FLUX2 = of("Flux2Transformer2DModel", **TWO_STREAMS | {"axes_dims_rope": (4, 4, 4, 4)},
           timestep_guidance_channels=16)
CHROMA = of("ChromaTransformer2DModel", **TWO_STREAMS, approximator_num_channels=16,
            approximator_hidden_dim=16, approximator_layers=1)
SD3 = of("SD3Transformer2DModel", **BLOCK | {"num_layers": 2}, sample_size=4, out_channels=4,
         joint_attention_dim=TEXT, caption_projection_dim=32, pooled_projection_dim=POOLED,
         pos_embed_max_size=8, dual_attention_layers=(0,), qk_norm="rms_norm")
PIXART = of("PixArtTransformer2DModel", **BLOCK, sample_size=4, cross_attention_dim=32, caption_channels=TEXT)
SANA = of("SanaTransformer2DModel", **BLOCK, out_channels=4, num_cross_attention_heads=2, sample_size=4,
          cross_attention_head_dim=16, cross_attention_dim=32, caption_channels=TEXT)
DIT = of("DiTTransformer2DModel", **BLOCK, out_channels=8, sample_size=4)
HUNYUAN_DIT = of("HunyuanDiT2DModel", **BLOCK | {"num_layers": 4}, patch_size=2, sample_size=4,
                 hidden_size=32, cross_attention_dim=TEXT, cross_attention_dim_t5=TEXT,
                 pooled_projection_dim=POOLED, text_len=TOKENS, text_len_t5=TOKENS)
AURAFLOW = of("AuraFlowTransformer2DModel", **HEADS, sample_size=4, num_mmdit_layers=1, pos_embed_max_size=64,
              num_single_dit_layers=1, joint_attention_dim=TEXT, caption_projection_dim=32)
LUMINA = of("LuminaNextDiT2DModel", sample_size=4, hidden_size=32, num_layers=1, num_attention_heads=2,
            num_kv_heads=1, multiple_of=16, cross_attention_dim=TEXT)
LUMINA2 = of("Lumina2Transformer2DModel", sample_size=4, in_channels=4, hidden_size=32, num_layers=1,
             num_refiner_layers=1, num_attention_heads=2, num_kv_heads=1, multiple_of=16,
             axes_dim_rope=(4, 6, 6), axes_lens=(32, 16, 16), cap_feat_dim=TEXT)
COGVIEW4 = of("CogView4Transformer2DModel", **COGVIEW, rope_axes_dim=(8, 8))
HIDREAM = of("HiDreamImageTransformer2DModel", **BLOCK, patch_size=2, num_single_layers=1,
             caption_channels=[TEXT, TEXT], text_emb_dim=POOLED, axes_dims_rope=(4, 6, 6),
             max_resolution=(8, 8), llama_layers=[0, 1])
OMNIGEN = of("OmniGenTransformer2DModel", hidden_size=32, num_attention_heads=2, num_key_value_heads=2,
             intermediate_size=32, num_layers=1, pad_token_id=0, vocab_size=VOCABULARY, pos_embed_max_size=8,
             time_step_dim=16, rope_scaling={"short_factor": [1.0] * 8, "long_factor": [2.0] * 8})
QWEN_IMAGE = of("QwenImageTransformer2DModel", **BLOCK | {"in_channels": 16}, out_channels=4,
                joint_attention_dim=TEXT, axes_dims_rope=(4, 6, 6))
Z_IMAGE = of("ZImageTransformer2DModel", in_channels=4, dim=32, n_layers=1, n_refiner_layers=1, n_heads=2,
             n_kv_heads=2, cap_feat_dim=TEXT, axes_dims=[4, 6, 6], axes_lens=[64, 16, 16])
PRIOR = of("PriorTransformer", **HEADS, num_layers=1, embedding_dim=TEXT, num_embeddings=TOKENS)


def two_streams(d, axes=3, channels=4, **more):
    return call(hidden_states=d.patches(channels), encoder_hidden_states=d.text(), timestep=d.sigmas(),
                img_ids=d.patch_ids(axes), txt_ids=d.text_ids(axes), return_dict=False, **more)


def flux(d, **more):
    return two_streams(d, pooled_projections=d.pooled(), guidance=d.sigmas(), **more)


def sd3(d, **more):
    return call(hidden_states=d.image(), encoder_hidden_states=d.text(), pooled_projections=d.pooled(),
                timestep=d.timesteps(), **more)


def masked(d, sample, dtype=torch.int64, **more):
    return call(sample, encoder_hidden_states=d.text(), encoder_attention_mask=d.mask(dtype),
                timestep=d.timesteps(), **more)


def cogview(d):
    return call(d.image(), d.text(), d.timesteps(), original_size=d.pooled(2), target_size=d.pooled(2),
                crop_coords=d.pooled(2))


def qwen_image(d, **more):
    return call(hidden_states=d.patches(16), encoder_hidden_states=d.text(), timestep=d.sigmas(),
                encoder_hidden_states_mask=d.mask(), img_shapes=[[(1, 2, d.side)]] * BATCH, **more)


def omnigen(d):
    length = TOKENS + 1 + d.side
    return call(d.image(), d.sigmas(), torch.randint(VOCABULARY, (BATCH, TOKENS)), [], {},
                torch.ones(BATCH, length, length).tril(), torch.arange(length).repeat(BATCH, 1))


def z_image(d):
    prompts = [d.normal(TOKENS, TEXT), d.normal(TOKENS - 2, TEXT)]
    return call(list(d.video(frames=1)), d.sigmas(), prompts, return_dict=False)


CASES = [
    Case(FLUX, flux),
    Case(FLUX, lambda d: flux(d, controlnet_block_samples=[d.patches(32)], joint_attention_kwargs={},
                              controlnet_single_block_samples=[d.patches(32)]), "controlled"),
    Case(FLUX, flux, "fused_qkv", prepare=lambda model: model.fuse_qkv_projections()),
    Case(FLUX2, lambda d: two_streams(d, axes=4, guidance=d.sigmas())),
    Case(CHROMA, lambda d: two_streams(
        d, attention_mask=torch.cat([d.mask(torch.float32), torch.ones(BATCH, 2 * d.side)], dim=1))),
    Case(of("BriaTransformer2DModel", **TWO_STREAMS), two_streams),
    Case(of("OvisImageTransformer2DModel", **TWO_STREAMS, out_channels=4), two_streams),
    Case(of("LongCatImageTransformer2DModel", **TWO_STREAMS), two_streams),
    Case(SD3, sd3),
    Case(SD3, lambda d: sd3(d, skip_layers=[0] if d.side == 4 else []), "skipped_layers"),
    Case(PIXART, lambda d: masked(
        d, d.image(), added_cond_kwargs={"resolution": None, "aspect_ratio": None})),
    Case(SANA, lambda d: masked(d, d.image())),
    Case(DIT, lambda d: call(d.normal(d.batch, 4, 4, 4), d.timesteps(d.batch), d.token_ids()[:, 0])),
    Case(HUNYUAN_DIT, lambda d: call(
        d.image(), d.timesteps().float(), d.text(), d.mask(), d.text(), d.mask(), d.pooled(6),
        style=torch.zeros(BATCH, dtype=torch.int64), image_rotary_emb=d.rotation(d.side))),
    Case(AURAFLOW, lambda d: call(d.image(), d.text(), d.sigmas())),
    Case(LUMINA, lambda d: call(
        d.image(), d.sigmas(), d.text(), d.mask(), torch.polar(torch.ones(8, 8, 8), d.normal(8, 8, 8)),
        cross_attention_kwargs={"base_sequence_length": 4})),
    Case(LUMINA2, lambda d: masked(d, d.image(), torch.bool)),
    Case(of("CogView3PlusTransformer2DModel", **COGVIEW), cogview),
    Case(COGVIEW4, cogview),
    Case(HIDREAM, lambda d: call(
        d.image(), d.timesteps(), d.text(), d.normal(2, BATCH, TOKENS, TEXT), d.pooled())),
    Case(OMNIGEN, omnigen),
    Case(QWEN_IMAGE, qwen_image),
    Case(Z_IMAGE, z_image),
    Case(PRIOR, lambda d: call(
        d.normal(d.batch, TEXT), d.timestep(), d.normal(d.batch, TEXT), d.normal(d.batch, TOKENS, TEXT),
        d.mask(torch.bool, d.batch))),
    Case(of("PRXTransformer2DModel", in_channels=4, context_in_dim=TEXT, hidden_size=32, num_heads=2, depth=1,
            axes_dim=[8, 8]),
         lambda d: call(d.image(), d.sigmas(), d.text(), d.mask(torch.bool))),
    Case(of("HunyuanImageTransformer2DModel", **BLOCK, out_channels=4, num_single_layers=1,
            num_refiner_layers=1, text_embed_dim=TEXT, rope_axes_dim=(8, 8)),
         lambda d: call(d.image(), d.sigmas(), d.text(), d.mask())),
    Case(of("ErnieImageTransformer2DModel", hidden_size=32, num_attention_heads=2, num_layers=1,
            ffn_hidden_size=32, in_channels=4, out_channels=4, text_in_dim=TEXT, rope_axes_dim=(4, 6, 6)),
         lambda d: call(d.image(), d.sigmas(), d.text(), d.mask().sum(1))),
]
