"""Pipelines around a UNet."""

from tests.conformance.building import of
from tests.conformance.inputs import TEXT
from tests.conformance.models import autoencoders as vaes
from tests.conformance.models import unets
from tests.conformance.models.controls import ADAPTER, CONTROLNET
from tests.conformance.models.encoders import CLIP, CLIP_VISION, PROJECTED_CLIP, T5
from tests.conformance.models.image_transformers import PRIOR
from tests.conformance.pipelines.case import Case
from tests.conformance.pipelines.parts import DDIM, DPM, EULER, IMAGE_PROCESSOR, TOKENIZER, reading

# fmt: off
UNET = ("unet",)
UNCHECKED = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
SD = {"unet": unets.UNET, "vae": vaes.KL, "scheduler": DDIM, **reading(CLIP)}
XL = SD | reading(PROJECTED_CLIP, "_2") | {
    "unet": unets.XL_UNET.but(cross_attention_dim=2 * TEXT), "scheduler": EULER}
WIDE_CLIP = PROJECTED_CLIP.but(projection_dim=TEXT)
DDPM = of("DDPMScheduler", variance_type="learned_range")
CASCADE_SCHEDULER = of("DDPMWuerstchenScheduler")

CASES = [
    Case(of("StableDiffusionPipeline", **SD | {"vae": vaes.TINY}, **UNCHECKED), UNET, variant="tiny_vae"),
    Case(of("StableDiffusionInpaintPipeline", **SD | {"vae": vaes.ASYMMETRIC},
            **UNCHECKED), UNET, pictures=("image", "mask_image")),
    Case(of("StableDiffusionAdapterPipeline", **SD, **UNCHECKED, adapter=ADAPTER), UNET, pictures=("image",)),
    Case(of("StableDiffusionControlNetPipeline", **SD, **UNCHECKED, controlnet=[CONTROLNET, CONTROLNET]),
         ("unet", "controlnet"), pictures=("image",), variant="two_nets"),
    Case(of("StableDiffusionImageVariationPipeline", **UNCHECKED | {"feature_extractor": IMAGE_PROCESSOR},
            unet=unets.UNET, vae=vaes.KL, scheduler=DPM, image_encoder=CLIP_VISION),
         UNET, pictures=("image",)),
    Case(of("StableDiffusionXLImg2ImgPipeline", **XL), UNET, settings={"strength": 1.0}, pictures=("image",)),
    Case(of("StableDiffusionXLPAGPipeline", **XL), UNET),
    Case(of("AnimateDiffPipeline", **SD, motion_adapter=of(
            "MotionAdapter", block_out_channels=(16, 32), motion_layers_per_block=1,
            motion_num_attention_heads=2, motion_norm_num_groups=4)),
         UNET, settings={"num_frames": 2}),
    Case(of("StableVideoDiffusionPipeline", unet=unets.SVD_UNET, vae=vaes.TEMPORAL, scheduler=EULER,
            image_encoder=CLIP_VISION.but(image_size=224, patch_size=56), feature_extractor=IMAGE_PROCESSOR),
         UNET, size=(8, 16), pictures=("image",)),
    Case(of("KandinskyV22CombinedPipeline", unet=unets.KANDINSKY_UNET, scheduler=DDPM, movq=vaes.MOVQ,
            prior_prior=PRIOR, prior_image_encoder=CLIP_VISION, prior_text_encoder=WIDE_CLIP,
            prior_tokenizer=TOKENIZER, prior_image_processor=IMAGE_PROCESSOR,
            prior_scheduler=of("UnCLIPScheduler", prediction_type="sample", clip_sample=False)),
         ("unet", "prior_prior"), settings={"prior_num_inference_steps": 3}),
    Case(of("Kandinsky3Pipeline", unet=unets.KANDINSKY3_UNET, movq=vaes.MOVQ, scheduler=DDIM, **reading(T5)),
         UNET, size=(32, 32)),
    Case(of("StableCascadeCombinedPipeline", **reading(WIDE_CLIP), scheduler=CASCADE_SCHEDULER,
            decoder=unets.CASCADE.but(effnet_in_channels=4), prior_prior=unets.CASCADE_PRIOR,
            vqgan=of("PaellaVQModel", bottleneck_blocks=1, embed_dim=16, num_vq_embeddings=16,
                     scale_factor=0.002),  # or 99% of the pixels are clipped
            prior_text_encoder=WIDE_CLIP, prior_tokenizer=TOKENIZER, prior_scheduler=CASCADE_SCHEDULER),
         ("decoder", "prior_prior"), size=(80, 128), settings={"prior_num_inference_steps": 3}),
    Case(of("IFPipeline", **reading(T5), **UNCHECKED, watermarker=None, scheduler=DDPM,
            unet=unets.KANDINSKY_UNET.but(in_channels=3, out_channels=6, addition_embed_type="text",
                                          addition_embed_type_num_heads=2, encoder_hid_dim_type="text_proj")),
         UNET, size=(8, 16), settings={"clean_caption": False}),
    Case(of("LDMSuperResolutionPipeline", unet=unets.PLAIN_UNET.but(in_channels=6), scheduler=DDIM,
            vqvae=vaes.VQ.but(latent_channels=3)), UNET, size=(32, 32), pictures=("image",)),
    Case(of("DDPMPipeline", unet=unets.PLAIN_UNET, scheduler=of("DDPMScheduler")), UNET, size=None),
]
