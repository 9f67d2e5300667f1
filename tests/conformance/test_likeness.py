"""The comparison that every case rests on sees each kind of change, and nothing else."""

import pytest
import torch
from torch import nn

from tests.conformance.likeness import differences


def layer():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 4))
    module[0].cache = {"frames": [torch.ones(2), None], "index": [0]}
    module.register_forward_hook(lambda *_: None)
    return module


CHANGES = {
    "value": lambda inner: inner.cache["frames"][0].add_(1e-3),
    "nan": lambda inner: inner.cache["frames"][0][:1].fill_(torch.nan),
    "dtype": lambda inner: inner.double(),
    "counter": lambda inner: inner.cache.update(index=[1]),
    "popped": lambda inner: inner.cache["frames"].pop(),
    "tuple_for_list": lambda inner: inner.cache.update(index=(0,)),
    "attribute": lambda inner: setattr(inner, "seen", True),
    "hook": lambda inner: inner.register_forward_hook(print),
    "requires_grad": lambda inner: inner.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_is_seen(change):
    changed = layer()
    CHANGES[change](changed[0])
    assert differences(changed, layer())


def test_rounding_and_our_own_attributes_are_not():
    changed = layer()
    changed._compilefast_anything = object()
    changed[0].cache["frames"][0].add_(1e-6)
    assert not differences(changed, layer())
    assert differences(changed, layer(), tolerance=0)
