"""UNets for images, videos and sounds."""

import torch

from tests.conformance.building import of
from tests.conformance.inputs import BATCH, POOLED, TEXT, TOKENS, call
from tests.conformance.models.case import Case
from tests.conformance.models.image_transformers import masked

# fmt: off
# Several channels a group, or GroupNorm would cancel every bias and time embedding.
LEVELS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
XL_EMBEDDING = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4,
                "projection_class_embeddings_input_dim": POOLED + 6 * 4}


def blocks(suffix):
    return {"down_block_types": (f"CrossAttnDownBlock{suffix}", f"DownBlock{suffix}"),
            "up_block_types": (f"UpBlock{suffix}", f"CrossAttnUpBlock{suffix}"), "cross_attention_dim": TEXT}


UNET = of("UNet2DConditionModel", **LEVELS, **blocks("2D"), attention_head_dim=2, sample_size=8)
XL_UNET = UNET.but(**XL_EMBEDDING, use_linear_projection=True)
KANDINSKY_UNET = UNET.but(
    out_channels=8, addition_embed_type="image", encoder_hid_dim=TEXT, encoder_hid_dim_type="image_proj",
    down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"), attention_head_dim=8,
    up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
    mid_block_type="UNetMidBlock2DSimpleCrossAttn", resnet_time_scale_shift="scale_shift")
PLAIN_UNET = of("UNet2DModel", **LEVELS, sample_size=8, down_block_types=("DownBlock2D", "AttnDownBlock2D"),
                up_block_types=("AttnUpBlock2D", "UpBlock2D"))
# Some blocks of these two have 32 groups whatever the configuration says.
SVD_UNET = of("UNetSpatioTemporalConditionModel", **blocks("SpatioTemporal"), block_out_channels=(64, 64),
              layers_per_block=1, num_attention_heads=2, addition_time_embed_dim=4, sample_size=8,
              projection_class_embeddings_input_dim=12, num_frames=2)
UNET_3D = of("UNet3DConditionModel", **LEVELS, **blocks("3D"), attention_head_dim=8)
KANDINSKY3_UNET = of("Kandinsky3UNet", time_embedding_dim=16, groups=2, attention_head_dim=8,
                     layers_per_block=2, block_out_channels=(16, 32), cross_attention_dim=TEXT,
                     encoder_hid_dim=TEXT)
CASCADE = of("StableCascadeUNet", in_channels=4, out_channels=4, timestep_ratio_embedding_dim=8,
             conditioning_dim=16, block_out_channels=(16, 16), num_attention_heads=(2, 2),
             down_num_layers_per_block=(1, 1), up_num_layers_per_block=(1, 1),
             clip_text_pooled_in_channels=TEXT)
CASCADE_PRIOR = CASCADE.but(clip_text_in_channels=TEXT, clip_image_in_channels=TEXT, switch_level=(False,))


def unet(d, **more):
    return call(d.image(), d.timestep(), encoder_hidden_states=d.text(), **more)


def xl_conditions(d):
    return {"text_embeds": d.pooled(), "time_ids": d.pooled(6)}


def half_size(d, channels):
    return d.normal(BATCH, channels, 2, d.side // 2)


CASES = [
    Case(UNET, unet),
    Case(UNET, lambda d: call(d.normal(BATCH, 4, 5, d.side + 1), d.timestep().item(), d.text(),
                              encoder_attention_mask=d.mask()), "odd_size_masked"),
    # The UNet pops an adapter's residuals from the caller's list.
    Case(UNET, lambda d: unet(d, down_intrablock_additional_residuals=[d.image(16), half_size(d, 32)]),
         "adapted"),
    Case(UNET, lambda d: unet(
        d, down_block_additional_residuals=[d.image(16), d.image(16), half_size(d, 16), half_size(d, 32)],
        mid_block_additional_residual=half_size(d, 32)), "controlled"),
    Case(UNET, unet, "freeu", prepare=lambda model: model.enable_freeu(0.9, 0.2, 1.2, 1.4)),
    Case(XL_UNET, lambda d: unet(d, added_cond_kwargs=xl_conditions(d)), "xl"),
    Case(KANDINSKY_UNET, lambda d: call(
        d.image(), d.timestep(), None, added_cond_kwargs={"image_embeds": d.pooled(TEXT)}), "kandinsky"),
    Case(PLAIN_UNET, lambda d: call(d.image(3), d.timestep())),
    Case(of("UNet1DModel", block_out_channels=(32, 32, 32), extra_in_channels=64),
         lambda d: call(d.normal(BATCH, 2, 16 * d.side), d.sigmas())),
    Case(UNET_3D, lambda d: call(d.video(), d.timestep(), d.text())),
    Case(of("UNetMotionModel", **LEVELS, **blocks("Motion"), num_attention_heads=2,
            motion_num_attention_heads=2),
         lambda d: call(d.video(), d.timestep(), d.text().repeat_interleave(2, dim=0))),
    Case(SVD_UNET, lambda d: call(d.frames_first(8), d.sigmas()[0], d.normal(BATCH, 1, TEXT), d.pooled(3))),
    Case(of("I2VGenXLUNet", **LEVELS, **blocks("3D"), attention_head_dim=8),
         lambda d: call(d.video(), d.timestep(), d.timesteps(), d.video(), d.pooled(TEXT), d.text())),
    Case(KANDINSKY3_UNET, lambda d: masked(d, d.image())),
    Case(CASCADE_PRIOR, lambda d: call(
        d.image(), d.sigmas(), d.normal(BATCH, 1, TEXT), d.text(), d.normal(BATCH, 1, TEXT))),
    Case(of("UVit2DModel", hidden_size=16, cond_embed_dim=POOLED, micro_cond_encode_dim=4,
            micro_cond_embed_dim=20, encoder_hidden_size=TEXT, vocab_size=32, codebook_size=16,
            in_channels=16, block_out_channels=16, num_res_blocks=1, block_num_heads=2, num_hidden_layers=1,
            num_attention_heads=2, intermediate_size=32),
         lambda d: call(torch.randint(32, (BATCH, 4, d.side)), d.normal(BATCH, TOKENS, TEXT), d.pooled(),
                        d.pooled(5))),
]
