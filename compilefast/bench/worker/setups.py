"""The built-in set-ups: each takes a diffusers pipeline and its device, and changes the pipeline in place."""

from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention

from compilefast.bench.errors import BadInput
from compilefast.bench.models.catalog import DENOISERS
from compilefast.bench.worker.blocks import repeated_blocks

CACHE_THRESHOLD = 0.2  # With random weights, FLUX then skips about every other one of eight steps.


def model_offload(pipe: Any, device: str) -> None:
    pipe.enable_model_cpu_offload(device=device)


def sequential_offload(pipe: Any, device: str) -> None:
    pipe.enable_sequential_cpu_offload(device=device)


def group_offload(pipe: Any, device: str) -> None:
    """One block at a time, each fetched while the one before it runs."""
    options = {"num_blocks_per_group": 1, "use_stream": device == "cuda", "exclude_modules": "vae"}
    pipe.enable_group_offload(torch.device(device), **options)


def fp8_casting(pipe: Any, device: str) -> None:
    for denoiser in _denoisers(pipe):
        denoiser.enable_layerwise_casting(torch.float8_e4m3fn, denoiser.dtype)


def first_block_cache(pipe: Any, device: str) -> None:
    for denoiser in _denoisers(pipe):
        if not hasattr(denoiser, "enable_cache"):
            raise BadInput(f"diffusers has no cache for a {type(denoiser).__name__}")
        denoiser.enable_cache(diffusers.FirstBlockCacheConfig(CACHE_THRESHOLD))


def first_block_caches(pipe: Any) -> list[dict[str, Any]]:
    """The state of each such cache, by branch of guidance. diffusers has no public way to it."""
    modules = (module for denoiser in _denoisers(pipe) for module in denoiser.modules())
    registries = filter(None, (getattr(module, "_diffusers_hook", None) for module in modules))
    hooks = filter(None, (registry.get_hook("fbc_leader_block_hook") for registry in registries))
    return [hook.state_manager._state_cache for hook in hooks]


def hook(pipe: Any, device: str) -> None:
    """It keeps the middle block's latest output, as one that collects features would."""
    kept: dict[str, Any] = {}
    for denoiser in _denoisers(pipe):
        blocks = [denoiser.mid_block] if hasattr(denoiser, "mid_block") else repeated_blocks(denoiser)
        if not blocks:
            raise BadInput(f"a {type(denoiser).__name__} names no blocks to put a hook on")
        blocks[len(blocks) // 2].register_forward_hook(lambda _, __, output: kept.update(output=output))


def processor(pipe: Any, device: str) -> None:
    layers = (layer for denoiser in _denoisers(pipe) for layer in denoiser.modules())
    if not (crossing := [each for each in layers if isinstance(each, Attention) and each.is_cross_attention]):
        raise BadInput("this model has no cross-attention of diffusers' common kind")
    for layer in crossing:
        layer.set_processor(CrossAttention())  # type: ignore[arg-type]


class CrossAttention:
    """Plain cross-attention, as a user would write it: code that compilefast does not know."""

    def __call__(
        self, attn: Any, hidden_states: Any, encoder_hidden_states: Any = None, attention_mask: Any = None
    ) -> Any:
        parts = attn.to_q(hidden_states), attn.to_k(encoder_hidden_states), attn.to_v(encoder_hidden_states)
        q, k, v = (part.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for part in parts)
        mask = None if attention_mask is None else attention_mask[:, None]
        return attn.to_out[0](F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


def _denoisers(pipe: Any) -> list[Any]:
    return [module for name in DENOISERS if (module := getattr(pipe, name, None)) is not None]
