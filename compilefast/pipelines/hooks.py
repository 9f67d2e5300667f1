"""What accelerate, diffusers and the quantisation libraries put on a model's layers."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from compilefast.engines.interception import innermost_slot
from compilefast.engines.role import Moves
from compilefast.guard.rules import is_custom
from compilefast.runtime.weights import is_plain_tensor
from compilefast.torch_internals import PARAMETERS

_QUANTISERS = ("bitsandbytes.", "torchao.", "optimum.quanto.", "diffusers.quantizers.")
_HOOKS_ON_WEIGHTS = {"group_offloading", "layerwise_casting"}
# Layerwise casting puts it on each layer that has a LoRA. It only leaves out a cast, and can be recorded.
_HOOK_ON_ADAPTERS = "peft_autocast_disable"
_PLAIN_FORWARDS = tuple(
    kind.forward
    for kind in (
        *(nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
)


def why_wrapped(layer: nn.Module) -> str | None:
    if "_hf_hook" in vars(layer):
        return "accelerate moves its weights or inputs (CPU offload or device_map)"
    hooks = (name for name in _diffusers_hooks(layer) if name != _HOOK_ON_ADAPTERS)
    names = dict.fromkeys(name.partition("---")[0].replace("_", " ") for name in hooks)
    return f"a diffusers hook is on ({', '.join(names)})" if names else None


def moves_weights(layer: nn.Module) -> Moves:
    hooks = list(_accelerate_hooks(layer))
    if any(getattr(hook, "offload", False) for hook in hooks):
        return Moves.REPLACED_EACH_CALL
    if _HOOKS_ON_WEIGHTS & _diffusers_hooks(layer).keys():
        return Moves.EACH_CALL
    takes_turns = any(hasattr(hook, "prev_module_hook") or hasattr(hook, "other_hooks") for hook in hooks)
    return Moves.EACH_IMAGE if takes_turns else Moves.NEVER


def places_of_forward(layer: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    yield vars(layer), "_old_forward"
    for hook in _diffusers_hooks(layer).values():
        yield from ((vars(hook.fn_ref), name) for name in ("forward", "original_forward"))


def holds_own_weights(layer: nn.Module) -> bool:
    """Such a layer may be called more often than in eager, so it has to be of a kind that only computes."""
    names = _diffusers_hooks(layer).keys()
    if next(layer.children(), None) is not None or not names <= _HOOKS_ON_WEIGHTS:
        return False
    weights = [weight for weight in vars(layer)[PARAMETERS].values() if weight is not None]
    if not (names or "_hf_hook" in vars(layer) or any(map(_is_from_quantiser, (layer, *weights)))):
        return False
    hooks = *_accelerate_hooks(layer), *_diffusers_hooks(layer).values()
    return (
        (_is_from_quantiser(layer) or _only_computes(layer))
        and all(is_plain_tensor(weight) or _is_from_quantiser(weight) for weight in weights)
        and all(type(hook).__module__.startswith(("accelerate.", "diffusers.")) for hook in hooks)
        and innermost_slot(layer, places_of_forward(layer)) is not None
    )


def _only_computes(layer: nn.Module) -> bool:
    forward = type(layer).forward
    if "Norm" in type(layer).__name__:  # In training, one may update its statistics.
        return not is_custom(forward, ()) and not (layer.training and next(layer.buffers(), None) is not None)
    return forward in _PLAIN_FORWARDS


def _is_from_quantiser(value: Any) -> bool:
    return type(value).__module__.startswith(_QUANTISERS)


def _diffusers_hooks(layer: nn.Module) -> dict[str, Any]:
    return getattr(vars(layer).get("_diffusers_hook"), "hooks", {})


def _accelerate_hooks(layer: nn.Module) -> Iterator[Any]:
    pending = [vars(layer)["_hf_hook"]] if "_hf_hook" in vars(layer) else []
    for hook in pending:
        pending += getattr(hook, "hooks", ())  # several in a row
        yield hook
