"""The parts of a pipeline that have no weights."""

from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.conformance.building import of
from tests.conformance.inputs import TOKENS

# Of two lengths, so that the second request has another mask.
PROMPTS = "a red fox", "a lighthouse at dusk"


def _word_by_word():
    words = dict.fromkeys(["<pad>", "<s>", "</s>", "<unk>", *" ".join(PROMPTS).split()])
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    return tokenizer


TOKENIZER = of(
    "PreTrainedTokenizerFast",
    tokenizer_object=_word_by_word(),
    pad_token="<pad>",
    eos_token="</s>",
    model_max_length=TOKENS,
    chat_template="{{ messages[-1].content }}",
)
IMAGE_PROCESSOR = of("CLIPImageProcessorPil", size={"shortest_edge": 8}, crop_size=8)

DDIM = of("DDIMScheduler", steps_offset=1, clip_sample=False, beta_end=0.004)
EULER = of("EulerDiscreteScheduler", beta_end=0.004)
DPM = of("DPMSolverMultistepScheduler", beta_end=0.004)
FLOW = of("FlowMatchEulerDiscreteScheduler")
SHIFTED_FLOW = FLOW.but(use_dynamic_shifting=True)


def reading(encoder, suffix=""):
    return {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": TOKENIZER}
