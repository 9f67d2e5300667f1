import pytest
import torch.nn.functional as F

from compilefast.passes.conv import winograd_conv
from tests.passes.helpers import matches, randn, step_ops


@pytest.fixture
def small_layers_count(monkeypatch):
    monkeypatch.setattr(winograd_conv, "MIN_CHANNELS", 4)
    monkeypatch.setattr(winograd_conv, "MIN_TILES", 4)


def count(weight=(6, 4, 3, 3), x=(2, 4, 5, 4), **geometry):
    weight, bias, x = randn(weight, weight[:1], x)
    geometry = {"padding": 1} | geometry
    return matches("winograd_conv", lambda w, b, x: F.conv2d(x, w, b, **geometry), [weight, bias], [x])


@pytest.mark.usefixtures("small_layers_count")
@pytest.mark.parametrize("size", [(5, 4), (4, 7), (1, 3)])
def test_it_is_the_same_convolution_at_any_size(size):
    assert count(x=(2, 4, *size)) == 1


@pytest.mark.usefixtures("small_layers_count")
@pytest.mark.parametrize(
    "change",
    [
        {"stride": 2},
        {"padding": 0},
        {"dilation": 2},
        {"groups": 2, "x": (2, 8, 5, 4)},
        {"weight": (6, 4, 3, 1)},
    ],
)
def test_other_convolutions_are_left_alone(change):
    assert count(**change) == 0


@pytest.mark.usefixtures("small_layers_count")
@pytest.mark.parametrize(("size", "left"), [((6, 10), 0), ((6, 9), 1)])
def test_only_an_exact_doubling_is_taken_along(size, left):
    def upsample(weight, x):
        return F.conv2d(F.interpolate(x, size), weight, padding=1)

    weight, x = randn((6, 4, 3, 3), (2, 4, 3, 5))
    ops = step_ops(upsample, [weight], [x])
    assert (ops["bmm"], ops.get("upsample_nearest2d", 0)) == (1, left)


def test_narrow_layers_are_left_alone():
    assert count(x=(2, 4, 64, 64)) == 0
