"""Each kind of change that the guard has to see, on the smallest module that has the part."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from compilefast.guard.snapshot import Snapshot


def model(layers=300):  # more than one batch of holders
    adapters = nn.ModuleDict({"first": nn.Linear(2, 2)})
    module = nn.Sequential(*(nn.Identity() for _ in range(layers)))
    module.append(nn.Sequential(adapters, nn.ParameterDict(), nn.Linear(1, 1)))
    last = module[-1]
    last.scaling, last.before, last.after = {"scale": 0.6, "first": 1}, [1], []
    last.options, last.order = {}, OrderedDict(a=1, b=1)
    return module


CHANGES = {
    "a value of another type": lambda m: m.scaling.update(first=True),
    "another float": lambda m: m.scaling.update(scale=0.6000001),
    "a renamed key": lambda m: m.scaling.update(second=m.scaling.pop("first")),
    "an empty dict filled at once": lambda m: m.options.update({"first": 1}),
    "a cleared dict": lambda m: m.scaling.clear(),
    "another order": lambda m: m.order.move_to_end("a"),
    "another attribute dict": lambda m: setattr(m, "__dict__", vars(m) | {"training": False}),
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


def test_a_write_to_an_object_is_seen_in_its_dict():
    module, arguments = model(layers=1), type("Arguments", (), {})()
    arguments.scale = 1
    module[0].options = vars(arguments)
    snapshot = Snapshot(module)
    arguments.scale = 2
    assert not snapshot.still_holds(module)


def test_a_dict_that_has_outgrown_its_object_is_no_change():
    module = model(layers=1)
    snapshot, names = Snapshot(module), [f"extra_{n}" for n in range(40)]
    vars(module[0]).update(dict.fromkeys(names))
    for name in names:
        delattr(module[0], name)
    assert snapshot.still_holds(module)


def test_a_patched_class_is_seen(monkeypatch):
    module = model()
    snapshot = Snapshot(module)
    monkeypatch.setattr(nn.Identity, "forward", nn.Flatten.forward)
    assert not snapshot.still_holds(module)


def test_an_attribute_written_by_hot_code_is_seen():
    """The interpreter specialises a store that has run often, and then takes a shorter way to the dict."""
    module = nn.Sequential(nn.Identity())
    state = module[0].state = torch.optim.Optimizer.__new__(torch.optim.Optimizer)
    for value in range(200):
        snapshot = Snapshot(module)
        state.value = value
        assert not snapshot.still_holds(module)


def test_a_scale_that_was_undone_is_no_change_and_a_later_one_is():
    module = model()
    snapshot, scaling = Snapshot(module), module[-1].scaling
    scaling["scale"] = scaling["scale"] * 0.9 / 0.9 + 1e-16
    assert scaling["scale"] != 0.6 and snapshot.still_holds(module)
    scaling["scale"] *= 0.9
    assert not snapshot.still_holds(module)


@pytest.mark.parametrize("change", [lambda names: names.append("b"), list.clear], ids=["longer", "empty"])
def test_an_equal_list_of_names_is_no_change_and_is_watched_from_then_on(change):
    module = model(layers=1)
    module[0].active = ["a"]
    snapshot = Snapshot(module)
    for _ in range(2):
        module[0].active = ["a"]
        assert snapshot.still_holds(module)
    change(module[0].active)
    assert not snapshot.still_holds(module)
    module[0].active = list(module[0].active)
    assert not snapshot.still_holds(module)
