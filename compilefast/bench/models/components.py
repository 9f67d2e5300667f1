"""Pipeline components with seeded random weights, made straight on their device."""

import string
import zlib
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from compilefast.bench.models import architectures, transformer_architectures

_WORD_PIECES = [letter + end for letter in string.printable[:94] for end in ("", "</w>")]
_VOCABULARY = [*_WORD_PIECES, "<|startoftext|>", "<|endoftext|>"]


def build_component(
    name: str,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    tiny: bool = False,
    **overrides: Any,
) -> Any:
    """Build any key of either module's `FULL`. `overrides` change its configuration."""
    known = architectures if name in architectures.FULL else transformer_architectures
    config, kind = (known.TINY if tiny else known.FULL)[name] | overrides, known.CLASSES.get(name)
    # Only parameters are left empty, so buffers such as CLIP's positions keep their values.
    with init_empty_weights(include_buffers=False):
        module = getattr(diffusers, kind)(**config) if kind else _text_encoder(config, name == "clip-g")
    _fill_weights(module, torch.device(device), dtype, seed=zlib.crc32(name.encode()))
    saved = module.state_dict().keys()
    for key, buffer in module.named_buffers():
        if key in saved and buffer.is_floating_point():  # loading casts those that a checkpoint holds
            buffer.data = buffer.to(dtype)
    return module.to(device).eval()


def build_tokenizer() -> Any:
    """Over single characters, which needs no download. Prompts are padded to 77 tokens anyway."""
    vocabulary = {piece: index for index, piece in enumerate(_VOCABULARY)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def _text_encoder(config: architectures.Config, projected: bool) -> Any:
    last = len(_VOCABULARY) - 1
    tokens = {"bos_token_id": last - 1, "eos_token_id": last, "pad_token_id": last}
    kind = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    return kind(transformers.CLIPTextConfig(**config | tokens))


def _fill_weights(root: torch.nn.Module, device: torch.device, dtype: torch.dtype, seed: int) -> None:
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
    in_fp32 = set(getattr(root, "_keep_in_fp32_modules", None) or ())  # as `from_pretrained` leaves them
    for path, module in root.named_modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            # Drawn in fp32, so that every dtype holds the same model up to rounding.
            values = torch.empty(empty.shape, device=device, dtype=torch.float32)
            if generator is not None:
                values.normal_(*_mean_and_deviation(name, empty.shape), generator=generator)
            is_kept = in_fp32.intersection([*path.split("."), name])
            setattr(module, name, torch.nn.Parameter(values if is_kept else values.to(dtype)))


def _mean_and_deviation(name: str, shape: torch.Size) -> tuple[float, float]:
    """Each layer keeps its input's variance, and no parameter has a value that would hide it (0 or 1)."""
    if len(shape) > 1 and name != "gamma":  # a video VAE's norms keep their gains in several dimensions
        return 0.0, shape[1:].numel() ** -0.5
    return (1.0 if name in ("weight", "gamma") else 0.0), 0.1
