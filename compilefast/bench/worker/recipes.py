"""The built-in variants: each takes a diffusers pipeline, and changes it in place."""

import functools
from typing import Any

import torch

import compilefast
from compilefast.bench.errors import Unavailable
from compilefast.bench.models.catalog import DENOISERS
from compilefast.bench.models.pipelines import upcasts_vae
from compilefast.bench.variants import compile_options
from compilefast.bench.worker.blocks import repeated_blocks
from compilefast.bench.worker.internals import allow_recompiles, map_tensors
from compilefast.ops import fp8


def unchanged(pipe: Any) -> None:
    """The baseline."""


def with_compilefast(pipe: Any, **options: Any) -> None:
    if options.get("precision") == "fp8" and (reason := fp8.why_unfit(pipe._execution_device)):
        raise Unavailable(f"FP8 needs compute capability 8.9 or newer, and {reason}")
    compilefast.compile(pipe, **compile_options(options))


def with_xformers(pipe: Any) -> None:
    try:
        pipe.enable_xformers_memory_efficient_attention()
    except (ImportError, NotImplementedError) as error:
        reason = str(error).splitlines()[0]
        raise Unavailable(f"xformers has no kernels for this machine: {reason}") from error


def with_torch_compile(pipe: Any, mode: str, dynamic: bool | None = False) -> None:
    """Stock torch.compile as a careful user sets it up, on the components that compilefast takes.

    Shapes are static unless asked: the base and the refiner run the same code, which Dynamo would take
    for changing sizes.
    """
    allow_recompiles()
    # A CUDA graph's outputs last until the next step begins. The ControlNet's go to the UNet within
    # one step and the UNet's are used at once, so only the text encoders' need copying.
    has_controlnet = getattr(pipe, "controlnet", None) is not None
    without_graphs = "max-autotune-no-cudagraphs" if mode == "max-autotune" else "default"
    if any(map(_is_offloaded, pipe.components.values())):  # each move of a weight would cost a new capture
        mode = without_graphs
    for name in DENOISERS:
        if (denoiser := getattr(pipe, name, None)) is None:
            continue
        if name != "unet" and (blocks := repeated_blocks(denoiser)):
            # As diffusers recommends. Blocks share their code, and a graph would be captured anew for each.
            for block in blocks:
                block.compile(mode=without_graphs, dynamic=dynamic)
        else:
            # Some pipelines call their transformer twice before they use either output.
            _compile(denoiser, mode, dynamic, begins_step=not has_controlnet, copies_outputs=name != "unet")
    if has_controlnet:
        _compile(pipe.controlnet, mode, dynamic)
    for name in ("text_encoder", "text_encoder_2"):
        encoder = getattr(pipe, name, None)
        if encoder is not None and not _is_compiled(encoder):
            if hasattr(pipe, "text_encoder_2"):
                _install_output_hooks(encoder, pipe._execution_device)
            _compile(encoder, mode, dynamic, copies_outputs=True)
    if hasattr(pipe, "vae"):
        # An upcast moves the weights at every image, and each move would cost a new capture.
        # A video VAE keeps a call's outputs for the next, which a graph would overwrite.
        takes_graphs = not upcasts_vae(pipe) and _is_flat(pipe.vae)
        for half in (pipe.vae.encoder, pipe.vae.decoder):
            _compile(half, mode if takes_graphs else without_graphs, dynamic)


def _is_flat(module: Any) -> bool:
    return all(weight.ndim <= 4 for weight in module.parameters())


def _is_compiled(module: Any) -> bool:
    """True of the components that the refiner shares with the base."""
    return "has_stock_compile" in vars(module)


def _is_offloaded(component: Any) -> bool:
    registry = getattr(component, "_diffusers_hook", None)
    return hasattr(component, "_hf_hook") or bool(registry and registry.get_hook("group_offloading"))


@torch.no_grad()
def _install_output_hooks(encoder: Any, device: torch.device) -> None:
    """transformers does that when first asked for hidden states, under a lock that would break the graph."""
    encoder(torch.zeros(1, 1, dtype=torch.long, device=device), output_hidden_states=True)


def _compile(
    module: Any, mode: str, dynamic: bool | None, begins_step: bool = True, copies_outputs: bool = False
) -> None:
    if _is_compiled(module):
        return
    if _is_flat(module):  # `to` refuses 3-D convolutions
        module.to(memory_format=torch.channels_last)
    # Model offloading puts its hook anew around this inner method, after every image.
    method = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    compiled = torch.compile(getattr(module, method), mode=mode, dynamic=dynamic)

    @functools.wraps(getattr(module, method))
    def forward(*args: Any, **kwargs: Any) -> Any:
        if begins_step:
            torch.compiler.cudagraph_mark_step_begin()
        outputs = compiled(*args, **kwargs)
        return map_tensors(torch.clone, outputs) if copies_outputs else outputs

    vars(module).update({method: forward, "has_stock_compile": True})
