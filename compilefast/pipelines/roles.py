"""What the arguments of diffusers' models mean, and the habits of its and transformers' layers."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.engines.role import Number, Role
from compilefast.guard.rules import why_custom
from compilefast.pipelines import adapters, hooks
from compilefast.pipelines.components import Part, diffusers_classes, is_diffusers_own, is_pipeline
from compilefast.runtime.call import Call

# One VAE pass covers at most this many pixels, or one image. That fills a GPU, and keeps a large
# batch under the 2^31 elements at which library kernels fail.
_PIXELS_PER_VAE_PASS = 2**20
_XFORMERS_AS_SDPA = {
    "XFormersAttnProcessor": "AttnProcessor2_0",
    "IPAdapterXFormersAttnProcessor": "IPAdapterAttnProcessor2_0",
}


@dataclasses.dataclass(frozen=True)
class LibraryRole(Role):
    came_with_pipeline: bool = False

    # A pipeline leaves an empty registry of hooks after its first image. One with hooks is seen below.
    bookkeeping = ("_diffusers_hook",)
    wrapping = ("_hf_hook", "_old_forward", "modules")  # the last is `hook_search`'s
    adapter_records = ("peft_config",)
    view_of = staticmethod(adapters.view_of)
    follows_call_scale = staticmethod(adapters.follows_call_scale)
    is_pipeline = staticmethod(is_pipeline)
    why_wrapped = staticmethod(hooks.why_wrapped)
    moves_weights = staticmethod(hooks.moves_weights)
    places_of_forward = staticmethod(hooks.places_of_forward)
    holds_own_weights = staticmethod(hooks.holds_own_weights)

    def keyword_with_scale(self, module: nn.Module) -> str | None:
        return adapters.keyword_with_scale(type(module).forward)

    def timesteps_of(self, pipeline: Any) -> Any:
        return getattr(vars(pipeline).get("scheduler"), "timesteps", None)

    def why_unsupported(self, layer: nn.Module) -> str | None:
        is_sliced = type(vars(layer).get("processor")).__name__.startswith("SlicedAttn")
        return "attention slicing is enabled" if is_sliced else None

    def helpers_of(self, layer: nn.Module) -> Iterable[Any]:
        return [vars(layer)["processor"]] if "processor" in vars(layer) else ()

    def gives_like_its_input(self, layer: nn.Module) -> bool:
        """Joint attention returns a pair, and some models' attention another width."""
        is_joint = getattr(layer, "add_k_proj", None) is not None
        return not is_joint and getattr(layer, "out_dim", None) in (None, getattr(layer, "query_dim", None))

    def prepare(self, module: nn.Module, call: Call) -> None:
        _install_output_hooks(module, call.arguments[1])
        if call.tensors:
            _fill_rope_tables(module, call.tensors[0].device)

    @contextmanager
    def while_recorded(self, module: nn.Module, classes: Collection[type]) -> Iterator[None]:
        """xformers' kernels are invisible to a recording, so their processors act as PyTorch's meanwhile."""
        swapped: dict[Any, type] = {}
        try:
            for layer in (
                module.modules() if any(kind.__name__ in _XFORMERS_AS_SDPA for kind in classes) else ()
            ):
                processor = getattr(layer, "processor", None)
                # Only then do the two compute the same.
                if is_diffusers_own(processor, *_XFORMERS_AS_SDPA) and _is_plain_attention(layer):
                    kind = swapped[processor] = type(processor)
                    processor.__class__ = getattr(inspect.getmodule(kind), _XFORMERS_AS_SDPA[kind.__name__])
            yield
        finally:
            for processor, kind in swapped.items():
                processor.__class__ = kind

    def passes(self, module: Any, batch: Tensor) -> tuple[Tensor, ...]:
        if not is_diffusers_own(module, "Encoder", "Decoder") or batch.ndim != 4:
            return (batch,)
        scale = 2 ** (len(module.up_blocks) - 1) if hasattr(module, "up_blocks") else 1
        images = max(1, _PIXELS_PER_VAE_PASS // max(1, batch.shape[-2] * batch.shape[-1] * scale**2))
        return batch.split(images) if len(batch) > images else (batch,)

    def output_layout(self, caller: FrameType | None) -> torch.memory_format | None:
        """diffusers' pipelines hand a ControlNet's outputs straight to the UNet, which wants them NHWC."""
        while self.feeds_unet and caller:
            module = caller.f_globals.get("__name__", "")
            if not module.startswith(("torch.", "diffusers.models.")):
                return torch.channels_last if module.startswith("diffusers.pipelines.") else None
            caller = caller.f_back
        return None


def _install_output_hooks(module: nn.Module, kwargs: dict[str, Any]) -> None:
    """transformers hooks a model's layers when it is first asked for their outputs, as SDXL does."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    if capturing and (kwargs.get("output_hidden_states") or kwargs.get("output_attentions")):
        towers = [layer for layer in module.modules() if _is_wrapped_in(type(layer).forward, capturing)]
        if len(towers) == 1:  # of several, only the call itself can tell which it needs
            capturing.maybe_install_capturing_hooks(towers[0])


def _fill_rope_tables(module: nn.Module, device: torch.device) -> None:
    """Z-Image's are made at its first call. Asking for no position at all makes them."""
    for embedder in vars(module).values():
        is_unfilled = (
            is_diffusers_own(embedder, "RopeEmbedder") and vars(embedder).get("freqs_cis", ()) is None
        )
        if is_unfilled and not why_custom([embedder, embedder.precompute_freqs_cis], ()):
            embedder(torch.zeros((0, len(embedder.axes_dims)), dtype=torch.int32, device=device))


def _is_wrapped_in(function: Any, source: ModuleType) -> bool:
    def is_from_source(wrapper: Any) -> bool:
        return getattr(wrapper, "__globals__", None) is vars(source)

    return is_from_source(inspect.unwrap(function, stop=is_from_source))


def _is_plain_attention(layer: Any) -> bool:
    return bool(layer.scale_qk) and layer.norm_q is None and layer.norm_k is None


_TIMESTEPS = ("timestep", "timesteps", "timestep_ratio", "t")
_RESIDUALS = frozenset(("down_block_additional_residuals", "mid_block_additional_residual"))
_FROM_CONTROLNET = re.compile("residual|_samples$|block_controlnet")
_TIMESTEP_KINDS = {
    "UNet2DConditionModel": (int, float),
    "UNet2DModel": (int,),  # it truncates a float
    "ControlNetModel": (int, float),
}


def role_of(part: Part, came_with_pipeline: bool = False) -> LibraryRole:
    """A denoiser is whatever takes a timestep.

    Any argument but that, the first and a ControlNet's residuals is taken for conditioning. What depends on
    one that does change at each step is just computed again.
    """
    classes = diffusers_classes(part.module)
    is_vae_half = part.is_vae_half or is_diffusers_own(part.module, "Encoder", "Decoder")
    others = list(inspect.signature(type(part.module).forward).parameters)[2:]
    timestep = next((name for name in _TIMESTEPS if name in others), None)
    if timestep is None or is_vae_half or not classes:
        return LibraryRole(is_vae_half=is_vae_half, came_with_pipeline=came_with_pipeline)
    return LibraryRole(
        timestep,
        conditioning=frozenset(
            name for name in others if name != timestep and not _FROM_CONTROLNET.search(name)
        ),
        numbers=tuple(_numbers(classes, others)),
        late=_RESIDUALS,
        feeds_unet="ControlNetModel" in classes,
        is_unet=any("UNet" in name and not name.endswith("Mixin") for name in classes),
        came_with_pipeline=came_with_pipeline,
    )


def _numbers(classes: list[str], arguments: list[str]) -> Iterator[Number]:
    if kinds := next((_TIMESTEP_KINDS[name] for name in classes if name in _TIMESTEP_KINDS), None):
        yield Number("timestep", kinds)
    if "conditioning_scale" in arguments:  # every ControlNet only multiplies by it
        is_union = "ControlNetUnionModel" in classes
        yield Number("conditioning_scale", one_for_each="controlnet_cond" if is_union else None)
