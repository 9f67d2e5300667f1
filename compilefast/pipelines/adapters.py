"""What a call reads of peft's LoRA layers and of diffusers' IP-Adapter processors.

It reads neither an adapter's name nor one that is idle, and only multiplies by a scale. With those out of the
guard's description, one recording serves every LoRA of the same layers, at any scale.
"""

import functools
import inspect
import sys
from typing import Any

from torch import nn

from compilefast.guard.rules import View
from compilefast.pipelines.components import is_diffusers_own
from compilefast.runtime.scales import Scale, is_number
from compilefast.torch_internals import CHILDREN, registry_entries

_IP_PROCESSORS = (
    "IPAdapterAttnProcessor",
    "IPAdapterAttnProcessor2_0",
    "IPAdapterXFormersAttnProcessor",
    "FluxIPAdapterAttnProcessor",
    "SD3IPAdapterJointAttnProcessor2_0",
)
# They served to make the adapter, and to work out its scale.
_UNREAD_BY_PLAIN_LORA = frozenset(("r", "lora_alpha", "use_rslora"))


def view_of(layer: nn.Module, parts: dict[str, Any]) -> View | None:
    kind = type(layer)
    if kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ in ("Linear", "Conv2d"):
        return _view_of_lora(layer, parts)
    return _view_of_ip_processor(layer, parts) if is_diffusers_own(layer, *_IP_PROCESSORS) else None


def follows_call_scale(layer: nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(layer, tuners.BaseTunerLayer)


@functools.lru_cache(maxsize=256)
def keyword_with_scale(forward: Any) -> str | None:
    """That of the dict from which diffusers' decorator takes a scale for all LoRA layers, if it has one."""
    is_decorated = (
        inspect.isfunction(forward)
        and forward.__globals__.get("__name__") == "diffusers.utils.peft_utils"
        and forward.__code__.co_qualname.startswith("apply_lora_scale.")
        and getattr(sys.modules["diffusers.utils"], "USE_PEFT_BACKEND", False)
    )
    return inspect.getclosurevars(forward).nonlocals.get("kwargs_name") if is_decorated else None


def _view_of_lora(layer: Any, parts: dict[str, Any]) -> View | None:
    active, children = layer.active_adapters, parts[CHILDREN]
    used = [name for name in active if name in layer.lora_A]
    if layer.merged or layer.disable_adapters or len(set(used)) < len(used):
        return None
    if type(layer.scaling) is not dict or not all(is_number(layer.scaling.get(name)) for name in used):
        return None
    view = View({}, holders=[active, children])
    is_plain = not any(name in getattr(layer, "lora_variant", used) for name in used)
    for label, part in (parts | children).items():
        if label in (CHILDREN, "_active_adapter", "kwargs"):
            continue
        if label == "scaling":
            view.parts.update(
                {f"scaling.{n}": Scale(part, name, follows_call=True) for n, name in enumerate(used)}
            )
        elif (entries := _entries_by_adapter(layer, part, view.holders)) is None:
            view.parts[label] = part
        elif not (is_plain and label in _UNREAD_BY_PLAIN_LORA):
            view.parts.update(
                {f"{label}.{n}": entries[name] for n, name in enumerate(used) if name in entries}
            )
    for name in used if is_plain else ():
        for factor, dim in ((layer.lora_A[name], 0), (layer.lora_B[name], 1)):
            if type(factor) in (nn.Linear, nn.Conv2d):
                view.low_rank[factor] = dim
    return view


def _entries_by_adapter(layer: Any, part: Any, holders: list[Any]) -> Any:
    """A table whose keys are adapters' names. `holders` gets what would show a new entry."""
    if isinstance(part, nn.Module) and (attribute := registry_entries(part)):
        holders += part, vars(part), vars(part)[attribute]
        return vars(part)[attribute]
    if type(part) is dict and part.keys() <= layer.r.keys():
        holders.append(part)
        return part
    return None


def _view_of_ip_processor(processor: nn.Module, parts: dict[str, Any]) -> View | None:
    """Its scale is a number, or a list with a number or a list of numbers for each adapter."""
    view = View({label: part for label, part in parts.items() if label != "scale"})
    pending: list[tuple[str, Any, Any]] = [("scale", vars(processor), "scale")] if "scale" in parts else []
    for label, table, key in pending:
        if is_number(table[key]):
            view.parts[label] = Scale(table, key, is_switch=True)
        elif type(table[key]) is list and table[key] and label.count(".") < 2:
            view.inner_tables.append((table, key))
            pending += [(f"{label}.{index}", table[key], index) for index in range(len(table[key]))]
        else:
            return None
    return view
