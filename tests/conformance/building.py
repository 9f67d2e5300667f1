"""Minute models with seeded random weights, made only when a test asks for them."""

from dataclasses import dataclass
from importlib import import_module

import torch
from torch.utils._pytree import tree_map_only

_HOMES = "diffusers", "transformers", "diffusers.pipelines.deprecated.wuerstchen"


@dataclass(frozen=True)
class Blueprint:
    """A class of diffusers or transformers by name, so that a deselected case imports nothing."""

    kind: str
    config: dict

    def but(self, **changes):
        return Blueprint(self.kind, self.config | changes)

    def build(self):
        config = {name: _built(value) for name, value in self.config.items()}
        home = next(module for module in map(import_module, _HOMES) if hasattr(module, self.kind))
        kind = getattr(home, self.kind)
        return kind(kind.config_class(**config)) if hasattr(kind, "config_class") else kind(**config)


def of(kind, /, **config):
    return Blueprint(kind, config)


def _built(value):
    if isinstance(value, list):
        return [_built(item) for item in value]
    return value.build() if isinstance(value, Blueprint) else value


def moved(arguments, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)


def modules_of(target):
    if isinstance(target, torch.nn.Module):
        return {"": target}
    return {name: part for name, part in vars(target).items() if isinstance(part, torch.nn.Module)}


def make(blueprint, device):
    """A model or a pipeline, the same one every time."""
    torch.manual_seed(0)
    target = blueprint.build()
    for module in modules_of(target).values():
        _randomise(module.eval())
    return target.to(device)


@torch.no_grad()
def _randomise(module):
    """Zero convolutions, fresh norms and `torch.empty` pads would each let a mistake through."""
    for name, parameter in module.named_parameters():
        if parameter.squeeze().ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        else:
            is_gain = name.endswith(("weight", "gamma", "weight_g", "scale"))
            parameter.normal_(mean=float(is_gain), std=0.2)
