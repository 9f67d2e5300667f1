"""In FP8, a convolution after a GroupNorm leaves Winograd's form."""

from unittest import mock

import pytest
import torch.nn.functional as F

from compilefast.ops.dispatch import Card
from compilefast.passes.conv import winograd_conv
from tests.passes.conv.test_conv_passes import CONV, IMAGE, NORM, WIDTH, conv, resnet, resnet_operands
from tests.passes.helpers import randn, step_ops

FP8 = {"precision": "fp8", "relative_error": 0.06}


@pytest.fixture(autouse=True)
def small_layers_count():
    with (
        mock.patch.multiple(winograd_conv, MIN_CHANNELS=4, MIN_TILES=4),
        mock.patch("compilefast.ops.fp8.why_unfit", return_value=None),
    ):
        yield


def norm(x, scale, offset):
    return F.group_norm(x, 8, scale, offset)


def test_a_resnet_is_direct_again_with_its_shortcut():
    assert step_ops(resnet, *resnet_operands())["bmm"] == 2
    assert step_ops(resnet, *resnet_operands(), **FP8) == {"measure": 2, "normalize": 3, "conv_gemm": 2}


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_shortcut_from_one_map_comes_along_unless_it_is_shared(is_shared):
    def function(w, b, scale, offset, shortcut, x):
        other = F.conv2d(x, shortcut, offset)
        return norm(conv(norm(x, scale, offset), w, b) + other, scale, offset), (
            other if is_shared else x
        ) * 2

    ops = step_ops(function, randn(*CONV, *NORM, (WIDTH, WIDTH, 1, 1)), randn(IMAGE), **FP8)
    assert (ops["conv_gemm"], ops.get("linear", 0)) == (1, is_shared)


def test_a_convolution_that_follows_no_norm_keeps_winograds_form():
    def function(w, b, scale, offset, x):
        return norm(conv(x, w, b), scale, offset)

    assert step_ops(function, randn(*CONV, *NORM), randn(IMAGE), precision="fp8")["bmm"] == 1


def test_other_cards_keep_winograds_form():
    with mock.patch("compilefast.ops.dispatch.card", return_value=Card((8, 9), 1)):
        assert step_ops(resnet, *resnet_operands(), precision="fp8")["bmm"] == 2
