"""Pipelines around a transformer: for images, videos and sounds."""

import torch

from tests.conformance.building import of
from tests.conformance.inputs import POOLED, TEXT, TOKENS
from tests.conformance.models import autoencoders as vaes
from tests.conformance.models import encoders
from tests.conformance.models import image_transformers as images
from tests.conformance.models import video_transformers as videos
from tests.conformance.models.controls import FLUX_CONTROLNET
from tests.conformance.models.encoders import CLIP, GEMMA2, PROJECTED_CLIP, QWEN3, T5, UMT5
from tests.conformance.pipelines.case import Case
from tests.conformance.pipelines.parts import DDIM, DPM, FLOW, IMAGE_PROCESSOR, SHIFTED_FLOW, reading

# fmt: off
TRANSFORMER = ("transformer",)
SHORT = {"max_sequence_length": TOKENS}
AS_ASKED = SHORT | {"use_resolution_binning": False, "clean_caption": False}
CLIP_OF_FRAMES = SHORT | {"num_frames": 5}
# Wan tells a prompt's tokens from a picture's by there being 512 of them.
EMBEDDED = {"prompt_embeds": torch.linspace(0, 1e3, 512 * TEXT).sin().view(1, 512, TEXT), "guidance_scale": 1}
SHIFTED_VAE = vaes.KL.but(shift_factor=0.1, scaling_factor=0.5, use_quant_conv=False,
                          use_post_quant_conv=False)
NARROW_CLIP = CLIP.but(hidden_size=POOLED)
HALF_CLIP = PROJECTED_CLIP.but(hidden_size=TEXT // 2, projection_dim=POOLED // 2)
FLUX = {"transformer": images.FLUX.but(in_channels=16), "vae": SHIFTED_VAE, "scheduler": SHIFTED_FLOW,
        **reading(NARROW_CLIP), **reading(T5, "_2")}
WAN = {"transformer": videos.WAN, "vae": vaes.WAN_VAE, **reading(UMT5),
       "scheduler": of("UniPCMultistepScheduler", prediction_type="flow_prediction", use_flow_sigmas=True)}


def simple(kind, transformer, vae, encoder, scheduler=FLOW, **more):
    return of(kind, transformer=transformer, vae=vae, scheduler=scheduler, **reading(encoder), **more)


CASES = [
    Case(of("FluxPipeline", **FLUX), TRANSFORMER, settings=SHORT),
    Case(of("FluxInpaintPipeline", **FLUX), TRANSFORMER, settings=SHORT, pictures=("image", "mask_image")),
    Case(of("FluxControlNetPipeline", **FLUX, controlnet=FLUX_CONTROLNET.but(in_channels=16)),
         ("transformer", "controlnet"), settings=SHORT, pictures=("control_image",)),
    Case(simple("Flux2KleinPipeline", images.FLUX2.but(in_channels=16, guidance_embeds=False), vaes.FLUX2_VAE,
                QWEN3, SHIFTED_FLOW), TRANSFORMER, settings=SHORT | {"text_encoder_out_layers": (1,)}),
    Case(simple("ChromaPipeline", images.CHROMA.but(in_channels=16), SHIFTED_VAE, T5), TRANSFORMER,
         settings=SHORT),
    Case(simple("StableDiffusion3Pipeline", images.SD3, SHIFTED_VAE, HALF_CLIP, **reading(HALF_CLIP, "_2"),
                **reading(T5, "_3")), TRANSFORMER, settings=SHORT),
    Case(simple("PixArtSigmaPipeline", images.PIXART, vaes.KL, T5, DPM), TRANSFORMER, settings=AS_ASKED),
    Case(simple("SanaPipeline", images.SANA, vaes.DC, GEMMA2), TRANSFORMER, size=(32, 32),
         settings=AS_ASKED | {"complex_human_instruction": None}),
    Case(of("DiTPipeline", transformer=images.DIT, vae=vaes.KL, scheduler=DDIM), TRANSFORMER, size=None,
         settings={"class_labels": [3]}),
    Case(simple("AuraFlowPipeline", images.AURAFLOW, vaes.KL, UMT5), TRANSFORMER, settings=SHORT),
    Case(simple("Lumina2Pipeline", images.LUMINA2, SHIFTED_VAE, GEMMA2), TRANSFORMER, size=(32, 48),
         settings=SHORT | {"system_prompt": ""}),
    Case(simple("CogView4Pipeline", images.COGVIEW4, vaes.KL, of("GlmModel", **encoders.DECODER)),
         TRANSFORMER, size=(16, 16)),
    # Its template's first 34 tokens are cut off, and the rest is not padded.
    Case(simple("QwenImagePipeline", images.QWEN_IMAGE, vaes.QWEN_VAE, encoders.QWEN_VL, SHIFTED_FLOW),
         TRANSFORMER, size=(32, 48), settings={"prompt": "a red fox", "negative_prompt": "dusk"}),
    Case(simple("ZImagePipeline", images.Z_IMAGE, SHIFTED_VAE, QWEN3), TRANSFORMER,
         settings=SHORT | {"prompt": "a red fox"}),
    Case(of("WanPipeline", **WAN), TRANSFORMER, size=(32, 48), settings=CLIP_OF_FRAMES),
    Case(of("WanPipeline", **WAN, transformer_2=videos.WAN, boundary_ratio=0.6),
         ("transformer", "transformer_2"), size=(32, 48), settings=CLIP_OF_FRAMES, variant="two_experts"),
    Case(of("WanImageToVideoPipeline",
            **WAN | {"transformer": videos.WAN.but(in_channels=12, image_dim=TEXT, added_kv_proj_dim=32)},
            image_encoder=of("CLIPVisionModel", **encoders.VISION), image_processor=IMAGE_PROCESSOR),
         TRANSFORMER, size=(32, 48), settings=EMBEDDED | {"num_frames": 5}, pictures=("image",)),
    Case(simple("CogVideoXPipeline", videos.COGVIDEOX, vaes.COGVIDEOX_VAE, T5, of("CogVideoXDDIMScheduler")),
         TRANSFORMER, size=(32, 48), settings=CLIP_OF_FRAMES),
    Case(simple("HunyuanVideoPipeline", videos.HUNYUAN_VIDEO, vaes.HUNYUAN_VAE,
                of("LlamaModel", **encoders.DECODER | {"num_hidden_layers": 3}),
                **reading(NARROW_CLIP.but(max_position_embeddings=77), "_2")),
         TRANSFORMER, size=(32, 48),
         settings=CLIP_OF_FRAMES | {"prompt_template": {"template": "{}", "crop_start": 0}}),
    Case(simple("LTXPipeline", videos.LTX, vaes.LTX_VAE, T5, SHIFTED_FLOW), TRANSFORMER, size=(32, 32),
         settings=CLIP_OF_FRAMES),
    Case(simple("MochiPipeline", videos.MOCHI.but(in_channels=12), vaes.MOCHI_VAE.but(
            latent_channels=12, latents_mean=(0.1,) * 12, latents_std=(1.5,) * 12), T5),
         TRANSFORMER, size=(32, 48), settings=SHORT | {"num_frames": 7}),
    Case(simple("LattePipeline", videos.LATTE, vaes.KL, T5, DDIM), TRANSFORMER,
         settings={"video_length": 2, "clean_caption": False}),
    Case(simple("StableAudioPipeline", videos.STABLE_AUDIO, vaes.OOBLECK, T5,
                of("EDMDPMSolverMultistepScheduler"),
                projection_model=of("StableAudioProjectionModel", text_encoder_dim=TEXT,
                                    conditioning_dim=TEXT, min_value=0, max_value=8)),
         TRANSFORMER, size=None),
]
