"""Sorts GPU time by the kind of kernel that took it."""

import functools
import re
from collections.abc import Iterable

OTHER, IDLE = "other", "idle"
KINDS = (
    "convolution",
    "GEMM",
    "GEGLU GEMM",
    "self-attention",
    "cross-attention",
    "GroupNorm",
    "LayerNorm",
    "AdaLN and gates",
    "Q/K norm and RoPE",
    "activation",
    OTHER,
    IDLE,
)
# The first match counts. cuDNN's attention has "fprop" in its name, and its convolutions have "gemm".
_PATTERNS = (
    (OTHER, "elementwise|catarray"),
    ("Q/K norm and RoPE", "norm_rope"),
    ("AdaLN and gates", "residual_layer_norm|modulated"),
    ("activation", "swiglu|quantize_activated"),
    ("cross-attention", "cross_attention"),
    ("self-attention", "attention|sdpa|fmha|flash|compare_halves"),
    ("GEGLU GEMM", "geglu"),
    ("convolution", "conv(?!ert)|fprop|cudnn|interleave|phase_weights|^_patches"),
    ("GEMM", "gemm|gemv|matmul|linear|nvjet|cublas"),
    ("GroupNorm", "group_?norm"),
    ("LayerNorm", "layer_?norm|rms_?norm|channel_norm"),
)
_BEFORE_A_CONVOLUTIONS_GEMM = re.compile("winograd_conv_input|^_patches")

Kernel = tuple[int, int, str]  # start and end in ns, and the name


@functools.cache
def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _PATTERNS if re.search(pattern, name, re.IGNORECASE)), OTHER)


def ms_by_kind(kernels: Iterable[Kernel], start: int, end: int) -> dict[str, float]:
    """Shares out the time from `start` to `end`.

    Kernels overlap, and the time in which they do goes to the one that began first: one that was launched
    early, as a dependent, spends it waiting.
    """
    nanoseconds = dict.fromkeys(KINDS, 0)
    reached, awaited_products = start, 0
    for begins, ends, name in sorted(kernels):
        kind = kind_of(name)
        if _BEFORE_A_CONVOLUTIONS_GEMM.search(name):
            awaited_products += 1
        elif kind == "GEMM" and awaited_products:
            kind, awaited_products = "convolution", awaited_products - 1
        own = min(ends, end) - max(begins, reached)
        if own > 0:
            nanoseconds[kind] += own
            reached = min(ends, end)
    nanoseconds[IDLE] = end - start - sum(nanoseconds.values())
    return {kind: time / 1e6 for kind, time in nanoseconds.items()}
