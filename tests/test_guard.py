"""Each kind of change that the guard has to see, on the smallest module that has the part."""

import pytest
import torch
from torch import nn

from compilefast.runtime.guard import Snapshot


def model():
    adapters = nn.ModuleDict({"first": nn.Linear(2, 2)})
    module = nn.Sequential(*(nn.Identity() for _ in range(300)))  # more than one batch of holders
    module.append(nn.Sequential(adapters, nn.ParameterDict(), nn.Linear(1, 1)))
    module[-1].scaling, module[-1].before, module[-1].after = {"first": 1}, [1], []
    return module


CHANGES = {
    "a value of another type": lambda m: m.scaling.update(first=True),
    "a renamed key": lambda m: m.scaling.update(second=m.scaling.pop("first")),
    "an equal dict": lambda m: setattr(m, "scaling", dict(m.scaling)),
    "an item that moves on": lambda m: m.after.append(m.before.pop()),
    "a new attribute": lambda m: setattr(m, "scale", 2),
    "another class": lambda m: setattr(m[2], "__class__", nn.Bilinear),
    "an equal weight": lambda m: setattr(m[2], "bias", nn.Parameter(m[2].bias.data)),
    "a hook": lambda m: m[2].register_forward_hook(print),
    "a new adapter": lambda m: m[0].update({"second": nn.Identity()}),
    "an adapter's attribute": lambda m: m[0]["first"].eval(),
    "other adapters": lambda m: setattr(m[0], "_modules", {}),
    "a first parameter": lambda m: m[1].update({"first": torch.ones(1)}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    module = model()
    snapshot = Snapshot(module)
    assert snapshot.still_holds(module)
    CHANGES[name](module[-1])
    assert not snapshot.still_holds(module)
