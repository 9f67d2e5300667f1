"""transformers' text and image encoders, with the arguments that pipelines give them."""

from tests.conformance.building import of
from tests.conformance.inputs import POOLED, TEXT, TOKENS, VOCABULARY, call
from tests.conformance.models.case import Case

# fmt: off
LAYERS = {"hidden_size": TEXT, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CLIP_LIKE = LAYERS | WORDS | {"max_position_embeddings": TOKENS, "projection_dim": POOLED}
T5_LIKE = {"vocab_size": VOCABULARY, "d_model": TEXT, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2,
           "feed_forward_proj": "gated-gelu"}
DECODER = LAYERS | WORDS | {"num_key_value_heads": 1, "head_dim": 8}
VISION = LAYERS | {"image_size": 8, "patch_size": 4}

CLIP = of("CLIPTextModel", **CLIP_LIKE)
PROJECTED_CLIP = of("CLIPTextModelWithProjection", **CLIP_LIKE)
CLIP_VISION = of("CLIPVisionModelWithProjection", **VISION, projection_dim=TEXT)
T5 = of("T5EncoderModel", **T5_LIKE)
UMT5 = of("UMT5EncoderModel", **T5_LIKE)
GEMMA2 = of("Gemma2Model", **DECODER, sliding_window=4)
QWEN3 = of("Qwen3Model", **DECODER)
QWEN_VL = of("Qwen2_5_VLForConditionalGeneration",
             text_config=LAYERS | WORDS | {
                 "num_key_value_heads": 1,
                 "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}},
             vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2,
                            "out_hidden_size": TEXT, "patch_size": 2})


def masked(d, **more):
    return call(d.token_ids(), attention_mask=d.mask(batch=d.batch), **more)


def every_layer(d):
    return masked(d, output_hidden_states=True)


def pixels(d, **more):
    return call(d.normal(d.batch, 3, 8, 8), **more)


CASES = [
    Case(CLIP, lambda d: call(d.token_ids(), attention_mask=None)),
    Case(CLIP, masked, "masked"),
    Case(PROJECTED_CLIP, lambda d: call(d.token_ids(), output_hidden_states=True)),
    Case(CLIP_VISION, pixels),
    Case(of("CLIPVisionModel", **VISION), lambda d: pixels(d, output_hidden_states=True)),
    Case(of("SiglipVisionModel", **VISION), lambda d: pixels(d, output_hidden_states=True)),
    Case(T5, lambda d: call(d.token_ids(), output_hidden_states=False)),
    Case(T5, masked, "masked"),
    Case(UMT5, masked),
    Case(of("BertModel", **LAYERS, vocab_size=VOCABULARY), masked),
    Case(of("LlamaModel", **DECODER), every_layer),
    Case(of("LlamaForCausalLM", **DECODER), every_layer),
    Case(GEMMA2, masked),
    Case(of("Gemma3TextModel", **DECODER, sliding_window=4), every_layer),
    Case(of("GlmModel", **DECODER), lambda d: call(d.token_ids(), output_hidden_states=True)),
    Case(of("Qwen2Model", **DECODER), every_layer),
    Case(QWEN3, every_layer),
    Case(QWEN3, lambda d: masked(d, output_hidden_states=True, use_cache=False), "no_cache"),
    Case(QWEN_VL, every_layer),
]
