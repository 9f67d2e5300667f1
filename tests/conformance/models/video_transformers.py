"""Transformers that denoise a video or a sound."""

import torch

from tests.conformance.building import of
from tests.conformance.inputs import BATCH, POOLED, TEXT, TOKENS, call
from tests.conformance.models.case import Case
from tests.conformance.models.image_transformers import BLOCK, masked

# fmt: off
VIDEO = BLOCK | {"out_channels": 4}
WAN_LIKE = VIDEO | {"text_dim": TEXT, "freq_dim": 16, "ffn_dim": 32, "rope_max_seq_len": 16}
CAPTIONED = VIDEO | {"cross_attention_dim": 32, "caption_channels": TEXT}
HUNYUAN_LIKE = VIDEO | {"num_refiner_layers": 1, "text_embed_dim": TEXT, "rope_axes_dim": (4, 6, 6)}

WAN = of("WanTransformer3DModel", **WAN_LIKE)
COGVIDEOX = of("CogVideoXTransformer3DModel", **VIDEO, time_embed_dim=16, text_embed_dim=TEXT, sample_width=4,
               sample_height=4, sample_frames=5, max_text_seq_length=TOKENS)
HUNYUAN_VIDEO = of("HunyuanVideoTransformer3DModel", **HUNYUAN_LIKE, num_single_layers=1,
                   pooled_projection_dim=POOLED)
LTX = of("LTXVideoTransformer3DModel", **CAPTIONED)
MOCHI = of("MochiTransformer3DModel", **BLOCK | {"num_layers": 2}, pooled_projection_dim=16,
           text_embed_dim=TEXT, time_embed_dim=16, max_sequence_length=TOKENS)
LATTE = of("LatteTransformer3DModel", **CAPTIONED | {"out_channels": 8}, sample_size=4, patch_size=2,
           attention_bias=True, activation_fn="gelu-approximate", num_embeds_ada_norm=1000, video_length=2,
           norm_type="ada_norm_single", norm_elementwise_affine=False)
STABLE_AUDIO = of("StableAudioDiTModel", **VIDEO, sample_size=8, num_key_value_attention_heads=1,
                  cross_attention_dim=TEXT, time_proj_dim=16, global_states_input_dim=2 * TEXT,
                  cross_attention_input_dim=TEXT)


def wan(d, **more):
    return call(hidden_states=d.video(), timestep=d.timesteps(), encoder_hidden_states=d.text(), **more)


def allegro(d):
    positions = tuple(torch.randint(4, (1, 2 * d.side)) for _ in range(3))
    tables = tuple(d.rotation(4, 4) for _ in range(3))
    return masked(d, d.video(), image_rotary_emb=(tables, positions))


CASES = [
    Case(WAN, wan),
    Case(WAN, lambda d: call(d.video(), torch.rand(BATCH, 2 * d.side) * 1000, d.text()), "timestep_a_token"),
    Case(WAN.but(image_dim=8, added_kv_proj_dim=32),
         lambda d: call(d.video(), d.timesteps(), d.normal(BATCH, 512, TEXT), d.text(8)), "from_image"),
    Case(of("WanVACETransformer3DModel", **WAN_LIKE, vace_layers=[0], vace_in_channels=6),
         lambda d: wan(d, control_hidden_states=d.video(6), control_hidden_states_scale=d.normal(1))),
    Case(of("ChronoEditTransformer3DModel", **WAN_LIKE), wan),
    Case(of("SkyReelsV2Transformer3DModel", **WAN_LIKE, inject_sample_info=True),
         lambda d: wan(d, fps=[d.side // 6] * BATCH)),
    Case(COGVIDEOX, lambda d: call(d.frames_first(), d.text(), d.timesteps())),
    Case(COGVIDEOX.but(use_rotary_positional_embeddings=True, patch_size_t=2),
         lambda d: call(d.frames_first(), d.text(), d.timesteps(), image_rotary_emb=d.rotation(d.side)),
         "rotary"),
    Case(HUNYUAN_VIDEO, lambda d: masked(d, d.video(), pooled_projections=d.pooled(), guidance=d.sigmas())),
    Case(of("HunyuanVideo15Transformer3DModel", **HUNYUAN_LIKE, text_embed_2_dim=8, image_embed_dim=8),
         lambda d: call(d.video(), d.sigmas(), d.text(), d.mask(), encoder_hidden_states_2=d.text(8),
                        encoder_attention_mask_2=d.mask(), image_embeds=d.text(8))),
    Case(LTX, lambda d: masked(d, d.patches(), num_frames=1, height=2, width=d.side,
                               rope_interpolation_scale=(d.scale, 32, 32))),
    Case(MOCHI, lambda d: masked(d, d.video(), torch.bool)),
    Case(LATTE, lambda d: call(d.video(), d.timesteps(), d.text())),
    Case(of("AllegroTransformer3DModel", **CAPTIONED | {"attention_head_dim": 12, "cross_attention_dim": 24},
            sample_height=4, sample_width=4, sample_frames=2), allegro),
    Case(of("CosmosTransformer3DModel", **VIDEO, text_embed_dim=TEXT, adaln_lora_dim=8, max_size=(4, 16, 16),
            concat_padding_mask=False), lambda d: wan(d, fps=6 * d.side)),
    Case(of("EasyAnimateTransformer3DModel", **VIDEO, patch_size=2, mmdit_layers=1, time_embed_dim=16,
            text_embed_dim=TEXT), wan),
    Case(of("SanaVideoTransformer3DModel", **CAPTIONED, num_cross_attention_heads=2, sample_size=4,
            cross_attention_head_dim=16, rope_max_seq_len=16), lambda d: masked(d, d.video())),
    Case(of("Kandinsky5Transformer3DModel", in_text_dim=TEXT, in_text_dim2=POOLED, time_dim=16, model_dim=32,
            ff_dim=32, num_text_blocks=1, num_visual_blocks=1, axes_dims=(4, 6, 6)),
         lambda d: call(d.video().movedim(1, -1), d.text(), d.timesteps().float(), d.pooled(),
                        [torch.arange(2), torch.arange(2), torch.arange(d.side // 2)], torch.arange(TOKENS),
                        scale_factor=(1, 2, 2))),
    Case(STABLE_AUDIO, lambda d: call(d.normal(BATCH, 4, d.side), d.sigmas()[:1], d.text(),
                                      d.normal(BATCH, 1, 2 * TEXT), d.rotation(d.side + 1, 8))),
]
