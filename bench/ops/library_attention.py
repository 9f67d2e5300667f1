from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from compilefast.ops.attention.self_attention import _launch, self_attention, self_attention_reference

from .timing import Calls, random, report

# FLUX, Qwen-Image, Z-Image, Wan's two attentions, PixArt and SD3.5's two.
PLAIN = [(1, 24, 4608, 4608, 128), (1, 24, 4133, 4133, 128), (1, 30, 4128, 4128, 128)]
PLAIN += [(1, 12, 7800, 7800, 128), (1, 12, 7800, 512, 128), (2, 16, 4096, 4096, 72)]
PLAIN += [(2, 24, 4429, 4429, 64), (2, 24, 4096, 4096, 64)]
SELF = [sizes for sizes in PLAIN if sizes[2] == sizes[3]]
# PixArt's cross-attention, and Qwen-Image with prompts of two lengths.
MASKED = [(2, 16, 4096, 300, 72), (2, 24, 4133, 4133, 128)]


def operands(batch: int, heads: int, queries: int, keys: int, size: int) -> list[Tensor]:
    return [random(batch, tokens, heads, size).transpose(1, 2) for tokens in (queries, keys, keys)]


def only(
    backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Callable[[], Tensor]:
    return sdpa_kernel(backend)(lambda: F.scaled_dot_product_attention(q, k, v, mask))


def calls(*sizes: int) -> Calls:
    q, k, v = operands(*sizes)
    has_flash = torch.backends.cuda.is_flash_attention_available()
    return {
        "PyTorch's choice": lambda: F.scaled_dot_product_attention(q, k, v),
        "cuDNN": only(SDPBackend.CUDNN_ATTENTION, q, k, v),
        **({"flash": only(SDPBackend.FLASH_ATTENTION, q, k, v)} if has_flash else {}),
        "memory-efficient": only(SDPBackend.EFFICIENT_ATTENTION, q, k, v),
    }


def masked_calls(*sizes: int) -> Calls:
    q, k, v = operands(*sizes)
    batch, _, keys, _ = k.shape
    boolean = random(batch, 1, 1, keys) > 0
    additive = boolean.to(q.dtype).log()
    prepared = F.pad(additive, (0, -keys % 8))[..., :keys]
    return {
        "ours: additive, padded": lambda: F.scaled_dot_product_attention(q, k, v, prepared),
        "additive": lambda: F.scaled_dot_product_attention(q, k, v, additive),
        "boolean": lambda: F.scaled_dot_product_attention(q, k, v, boolean),
        "cuDNN": only(SDPBackend.CUDNN_ATTENTION, q, k, v, prepared),
        "memory-efficient": only(SDPBackend.EFFICIENT_ATTENTION, q, k, v, prepared),
        "no mask": lambda: F.scaled_dot_product_attention(q, k, v),
    }


def self_calls(*sizes: int) -> Calls:
    _, heads, _, _, size = sizes
    q, k, v = (x.transpose(1, 2).flatten(2) for x in operands(*sizes))
    return {
        "by our rule": lambda: self_attention(q, k, v, heads, size**-0.5),
        "our kernel": lambda: _launch(q, k, v, heads, size**-0.5, None),
        "PyTorch's choice": lambda: self_attention_reference(q, k, v, heads, size**-0.5),
    }


def main() -> None:
    columns = "(batch, heads, queries, keys, head size)"
    report(f"Attention {columns}", calls, PLAIN)
    report(f"Attention with a mask on its keys {columns}", masked_calls, MASKED)
    report(f"Our kernel on a transformer's self-attention {columns}", self_calls, SELF)


if __name__ == "__main__":
    main()
