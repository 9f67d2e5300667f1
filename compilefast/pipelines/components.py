"""Which modules of a pipeline or a model to take over. It goes by what they hold, not by attribute names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from compilefast.torch_internals import is_torch_compiled


class Part(NamedTuple):
    """One module whose `__call__` does the work."""

    component: str  # the pipeline's attribute, or a lone model's class
    path: str  # within the component; empty for the whole of it
    module: nn.Module
    is_vae_half: bool = False

    @property
    def name(self) -> str:
        return f"{self.component}.{self.path}" if self.path else self.component


def diffusers_classes(target: Any) -> list[str]:
    return [kind.__name__ for kind in type(target).__mro__ if kind.__module__.startswith("diffusers.")]


def is_diffusers_own(target: Any, *names: str) -> bool:
    """A subclass from elsewhere does not count."""
    return type(target).__name__ in names and type(target).__module__.startswith("diffusers.")


def is_pipeline(target: Any) -> bool:
    return "DiffusionPipeline" in diffusers_classes(target) or is_modular(target)


def is_modular(target: Any) -> bool:
    return "ModularPipeline" in diffusers_classes(target)


def pipelines_in(target: Any) -> dict[str, Any]:
    """A pipeline, and those that it combines, each by the prefix of its components' names."""
    found = {"": target} if is_pipeline(target) else {}
    for name, held in vars(target).items() if found else ():
        if is_pipeline(held) and held is not target:
            found[f"{name}."] = held
    return found


def find_parts(target: Any) -> list[Part]:
    """A module that a pipeline holds under two names is listed under both."""
    if isinstance(target, nn.Module):
        return list(_parts_of(type(target).__name__, target))
    if not is_pipeline(target):
        raise TypeError(f"expected a diffusers pipeline or a torch.nn.Module, not {type(target).__name__}")
    held: dict[str, nn.Module] = {}
    for prefix, pipe in pipelines_in(target).items():
        known = set(held.values())
        held |= {prefix + name: module for name, module in modules_of(pipe) if module not in known}
    return [part for name, module in held.items() for part in _parts_of(name, module)]


def modules_of(pipe: Any) -> Iterator[tuple[str, nn.Module]]:
    for name, value in list(vars(pipe).items()):
        items = enumerate(value) if isinstance(value, list | tuple) else ()
        for label, item in ((name, value), *((f"{name}.{index}", item) for index, item in items)):
            if isinstance(item, nn.Module):
                yield label, item


def _parts_of(name: str, module: Any) -> Iterator[Part]:
    classes, children = diffusers_classes(module), dict(module.named_children())
    if is_torch_compiled(module) or not classes:
        yield Part(name, "", module)
    elif isinstance(children.get("nets"), nn.ModuleList):  # several ControlNets
        yield from (Part(name, f"nets.{index}", net) for index, net in enumerate(module.nets))
    elif "SafetyChecker" in classes[0] and "vision_model" in children:  # the rest is NumPy on the host
        yield Part(name, "vision_model", module.vision_model)
    # `encode` and `decode` hold the tiling and the sampling, and call the halves below them.
    elif hasattr(module, "decode") and (
        halves := [p for p in ("encoder", "decoder", "decoder_unet") if p in children]
    ):
        yield from (Part(name, path, children[path], is_vae_half=True) for path in halves)
    else:
        yield Part(name, "", module)
