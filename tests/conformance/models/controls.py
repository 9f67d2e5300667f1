"""ControlNets and adapters."""

import torch

from tests.conformance.building import of
from tests.conformance.inputs import BATCH, POOLED, TEXT, call
from tests.conformance.models.case import Case
from tests.conformance.models.image_transformers import (
    QWEN_IMAGE,
    SANA,
    SD3,
    TWO_STREAMS,
    flux,
    masked,
    qwen_image,
    sd3,
)
from tests.conformance.models.unets import LEVELS, XL_EMBEDDING, blocks, unet, xl_conditions

# fmt: off
DOWN_HALF = LEVELS | {"down_block_types": blocks("2D")["down_block_types"], "cross_attention_dim": TEXT,
                      "attention_head_dim": 2, "conditioning_embedding_out_channels": (8, 16)}

CONTROLNET = of("ControlNetModel", **DOWN_HALF)
FLUX_CONTROLNET = of("FluxControlNetModel", **TWO_STREAMS, pooled_projection_dim=POOLED, guidance_embeds=True)
ADAPTER = of("T2IAdapter", channels=[16, 32], num_res_blocks=1, downscale_factor=2)


def picture(d):
    return d.image(3, zoom=2)


def union(d):
    return unet(d, controlnet_cond=[picture(d)], control_type=torch.eye(2)[[d.side // 6] * BATCH],
                control_type_idx=[d.side // 6], conditioning_scale=[d.scale],
                added_cond_kwargs=xl_conditions(d))


CASES = [
    Case(CONTROLNET, lambda d: unet(d, controlnet_cond=picture(d), conditioning_scale=d.scale)),
    Case(CONTROLNET, lambda d: unet(d, controlnet_cond=picture(d), guess_mode=d.side == 4), "guess_mode"),
    Case(of("MultiControlNetModel", controlnets=[CONTROLNET, CONTROLNET]), lambda d: unet(
        d, controlnet_cond=[picture(d), picture(d)], conditioning_scale=[d.scale, 0.5], return_dict=False)),
    Case(of("ControlNetUnionModel", **DOWN_HALF, **XL_EMBEDDING, num_control_type=2, num_trans_channel=16,
            num_trans_head=2, num_proj_channel=16), union),
    Case(of("SparseControlNetModel", **DOWN_HALF | {"down_block_types": blocks("Motion")["down_block_types"]},
            motion_num_attention_heads=2),
         lambda d: call(d.video(), d.timestep(), d.text().repeat_interleave(2, dim=0), d.video(), d.scale,
                        conditioning_mask=d.video(1))),
    Case(of("UNetControlNetXSModel", **blocks("2D"), block_out_channels=(16, 32), norm_num_groups=4,
            num_attention_heads=2, ctrl_conditioning_embedding_out_channels=(8, 16),
            ctrl_block_out_channels=(8, 16), ctrl_num_attention_heads=2, ctrl_max_norm_num_groups=4),
         lambda d: unet(d, controlnet_cond=picture(d), conditioning_scale=d.scale)),
    Case(FLUX_CONTROLNET, lambda d: flux(d, controlnet_cond=d.patches(), conditioning_scale=d.scale)),
    Case(of("SD3ControlNetModel", **SD3.config),
         lambda d: sd3(d, controlnet_cond=d.image(), conditioning_scale=d.scale)),
    Case(of("QwenImageControlNetModel", **QWEN_IMAGE.config),
         lambda d: qwen_image(d, controlnet_cond=d.patches(16), conditioning_scale=d.scale)),
    Case(of("SanaControlNetModel", **SANA.config),
         lambda d: masked(d, d.image(), controlnet_cond=d.image(), conditioning_scale=d.scale)),
    Case(ADAPTER, lambda d: call(picture(d))),
    Case(of("MultiAdapter", adapters=[ADAPTER, ADAPTER]),
         lambda d: call([picture(d), picture(d)], [d.scale, 0.5])),
]
