"""The streams of FLUX's single blocks, which each block splits and the next one joins."""

import pytest
import torch

from tests.passes.helpers import randn, step_ops

SPLITS = {
    "slices": lambda x: (x[:, :2], x[:, 2:]),
    "slices from the end": lambda x: (x[:, :-4], x[:, -4:-1], x[:, -1:]),
    "chunks": lambda x: x.chunk(3, 1),
    "equal parts": lambda x: x.split(3, -2),
    "given sizes": lambda x: x.split([1, 4, 2], 1),
}
NEAR_MISSES = {
    "swapped": lambda x, y: torch.cat([x[:, 2:], x[:, :2]], 1),
    "overlapping": lambda x, y: torch.cat([x[:, :3], x[:, 2:6]], 1),
    "short": lambda x, y: torch.cat([x[:, :2], x[:, 2:6]], 1),
    "two tensors": lambda x, y: torch.cat([x[:, :2], y[:, 2:]], 1),
    "every other": lambda x, y: torch.cat([x[:, ::2], x[:, 4:]], 1),
    "another dimension": lambda x, y: torch.cat(x.chunk(2, 0), 1),
}


@pytest.mark.parametrize("name", SPLITS)
def test_joining_what_was_split_costs_nothing(name):
    def function(x):
        return torch.cat(SPLITS[name](x), 1).sin(), SPLITS[name](x)[0].cos()

    assert "cat" not in step_ops(function, [], randn((2, 7, 4)))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_joins_stay(name):
    assert step_ops(NEAR_MISSES[name], [], randn((2, 7, 4), (2, 7, 4)))["cat"] == 1


def test_a_tensor_that_only_lends_its_dtype_is_not_computed():
    assert step_ops(lambda x, y: x.float().type_as(y.sin()), [], randn((3,), (3,))) == {"to": 2}
