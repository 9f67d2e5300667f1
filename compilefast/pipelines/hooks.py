"""What accelerate, diffusers and the quantisation libraries put on a model's layers."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from compilefast.engines.interception import innermost_slot
from compilefast.engines.role import Moves
from compilefast.guard.rules import has_custom_wrapper, is_custom
from compilefast.runtime.weights import is_plain_tensor

_QUANTISERS = ("bitsandbytes.", "torchao.", "optimum.quanto.", "diffusers.quantizers.")
_HOOKS_ON_WEIGHTS = {"group_offloading", "layerwise_casting"}
_HOOK_ON_ADAPTERS = "peft_autocast_disable"  # layerwise casting puts it on each layer that has a LoRA


def why_wrapped(layer: nn.Module) -> str | None:
    if "_hf_hook" in vars(layer):
        return "accelerate moves its weights or inputs (CPU offload or device_map)"
    names = dict.fromkeys(name.partition("---")[0].replace("_", " ") for name in _diffusers_hooks(layer))
    return f"a diffusers hook is on ({', '.join(names)})" if names else None


def moves_weights(layer: nn.Module) -> Moves:
    hooks = list(_accelerate_hooks(layer))
    if _HOOKS_ON_WEIGHTS & _diffusers_hooks(layer).keys() or any(getattr(h, "offload", False) for h in hooks):
        return Moves.EACH_CALL
    return (
        Moves.EACH_IMAGE
        if any(hasattr(hook, "prev_module_hook") or hasattr(hook, "other_hooks") for hook in hooks)
        else Moves.NEVER
    )


def places_of_forward(layer: nn.Module) -> Iterator[dict[str, Any]]:
    return (vars(hook.fn_ref) for hook in _diffusers_hooks(layer).values())


def holds_own_weights(layer: nn.Module) -> bool:
    """Such a layer may be called more often than in eager, so nobody else's code may be in it."""
    names = _diffusers_hooks(layer).keys()
    if names == {_HOOK_ON_ADAPTERS}:
        return all(map(_runs_library_code, layer.modules()))
    if next(layer.children(), None) is not None or not names <= _HOOKS_ON_WEIGHTS:
        return False
    is_wrapped = bool(names) or "_hf_hook" in vars(layer)
    return (is_wrapped or _is_quantised(layer)) and _runs_library_code(layer)


def _is_quantised(layer: nn.Module) -> bool:
    return _is_from_quantiser(layer) or any(map(_is_from_quantiser, layer.parameters(recurse=False)))


def _runs_library_code(layer: nn.Module) -> bool:
    hooks = *_accelerate_hooks(layer), *_diffusers_hooks(layer).values()
    return (
        (_is_from_quantiser(layer) or not is_custom(type(layer).forward, ()))
        and all(is_plain_tensor(w) or _is_from_quantiser(w) for w in layer.parameters(recurse=False))
        and all(type(hook).__module__.startswith(("accelerate.", "diffusers.")) for hook in hooks)
        and not has_custom_wrapper(layer)
        and innermost_slot(layer, places_of_forward(layer)) is not None
    )


def _is_from_quantiser(value: Any) -> bool:
    return type(value).__module__.startswith(_QUANTISERS)


def _diffusers_hooks(layer: nn.Module) -> dict[str, Any]:
    return getattr(vars(layer).get("_diffusers_hook"), "hooks", {})


def _accelerate_hooks(layer: nn.Module) -> Iterator[Any]:
    pending = [vars(layer)["_hf_hook"]] if "_hf_hook" in vars(layer) else []
    for hook in pending:
        pending += getattr(hook, "hooks", ())  # several in a row
        yield hook
