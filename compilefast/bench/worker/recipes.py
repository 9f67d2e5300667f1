"""The built-in variants: each takes a diffusers pipeline, and changes it in place."""

import functools
from typing import Any

import torch

import compilefast
from compilefast.bench.errors import BadInput
from compilefast.bench.worker.internals import clone_tensors
from compilefast.ops import fp8


def unchanged(pipe: Any) -> None:
    """The baseline."""


def with_compilefast(pipe: Any, **options: Any) -> None:
    if options.get("precision") == "fp8" and (reason := fp8.why_unfit(pipe.device)):
        raise BadInput(f"FP8 needs compute capability 8.9 or newer, and {reason}")
    compilefast.compile(pipe, **options)


def with_xformers(pipe: Any) -> None:
    try:
        pipe.enable_xformers_memory_efficient_attention()
    except (ImportError, NotImplementedError) as error:
        raise BadInput(f"xformers has no kernels for this machine: {str(error).splitlines()[0]}") from error


def with_torch_compile(pipe: Any, mode: str, dynamic: bool | None = False) -> None:
    """Stock torch.compile as a careful user sets it up, on the components that compilefast takes.

    Shapes are static unless asked: the base and the refiner run the same code, which Dynamo would take
    for changing sizes.
    """
    # A CUDA graph's outputs last until the next step begins. The ControlNet's go to the UNet within
    # one step and the UNet's are used at once, so only the text encoders' need copying.
    has_controlnet = getattr(pipe, "controlnet", None) is not None
    _compile(pipe.unet, mode, dynamic, begins_step=not has_controlnet)
    if has_controlnet:
        _compile(pipe.controlnet, mode, dynamic)
    for name in ("text_encoder", "text_encoder_2"):
        encoder = getattr(pipe, name, None)
        if encoder is not None and not _is_compiled(encoder):
            if hasattr(pipe, "text_encoder_2"):
                _install_output_hooks(encoder)
            _compile(encoder, mode, dynamic, copies_outputs=True)
    if hasattr(pipe, "vae"):
        # An upcast moves the weights at every image, and each move would cost a new capture.
        moves = (
            hasattr(pipe, "upcast_vae") and pipe.vae.config.force_upcast and pipe.vae.dtype == torch.float16
        )
        without_graphs = "max-autotune-no-cudagraphs" if mode == "max-autotune" else "default"
        for half in (pipe.vae.encoder, pipe.vae.decoder):
            _compile(half, without_graphs if moves else mode, dynamic)


def _is_compiled(module: Any) -> bool:
    """True of the components that the refiner shares with the base."""
    return "forward" in vars(module)


@torch.no_grad()
def _install_output_hooks(encoder: Any) -> None:
    """transformers does that when first asked for hidden states, under a lock that would break the graph."""
    encoder(torch.zeros(1, 1, dtype=torch.long, device=encoder.device), output_hidden_states=True)


def _compile(
    module: Any, mode: str, dynamic: bool | None, begins_step: bool = True, copies_outputs: bool = False
) -> None:
    if _is_compiled(module):
        return
    module.to(memory_format=torch.channels_last)
    compiled = torch.compile(module.forward, mode=mode, dynamic=dynamic)

    @functools.wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if begins_step:
            torch.compiler.cudagraph_mark_step_begin()
        outputs = compiled(*args, **kwargs)
        return clone_tensors(outputs) if copies_outputs else outputs

    module.forward = forward
