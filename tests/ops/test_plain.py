"""Which cards and shapes take the plain products, and what those compile to."""

import re
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from compilefast.ops import dispatch, trials
from tests.ops import plain_cases
from tests.ops.cases import Draw, linear_geglu_call
from tests.ops.conv.cases import conv_call, fp8_conv_call
from tests.ops.fp8.cases import fp8_projection_call
from tests.ops.offline import compiling_for

DRAW = Draw("meta", torch.float16)
RTX_AND_A100 = [80, 86, 89, 120]


def launched(architecture, *calls):
    names = set()
    with (
        compiling_for(architecture),
        mock.patch.object(dispatch, "launch", lambda kernel, *_, **__: names.add(kernel.__name__)),
    ):
        for call in calls:
            call()
    return names


@pytest.mark.parametrize(
    ("call", "cards"),
    [
        (linear_geglu_call(DRAW, (8192, 320)), RTX_AND_A100),
        (linear_geglu_call(DRAW, (2048, 640)), RTX_AND_A100),
        (linear_geglu_call(DRAW, (2048, 1280)), []),
        (linear_geglu_call(DRAW, (2048, 640), width=72), []),  # Its second tile would be nearly empty.
        (linear_geglu_call(Draw("meta", torch.float32), (8192, 320)), []),
        (conv_call(DRAW, (1, 512, 512, 128), 128), RTX_AND_A100),
        (conv_call(DRAW, (1, 512, 512, 256), 128), []),
        (conv_call(DRAW, (1, 64, 64, 512), 512, zoom=2), RTX_AND_A100),
        (conv_call(DRAW, (1, 64, 64, 1280), 1280, zoom=2), []),
        (conv_call(DRAW, (2, 64, 64, 320), 320, add="residual"), []),
        (conv_call(DRAW, (2, 64, 64, 320), 320, add=(320, 320)), []),
        (conv_call(DRAW, (2, 64, 64, 256), 256, add=(128,)), RTX_AND_A100),
        (conv_call(DRAW, (2, 64, 64, 256), 256, add="residual"), []),
        (conv_call(DRAW, (1, 64, 64, 128), 128), [86]),  # 32 tiles fill only the smallest card.
        (conv_call(DRAW, (500, 8, 8, 128), 128), []),  # Each tile would be half empty.
    ],
)
def test_a_plain_product_is_taken_only_where_it_saves_enough_traffic(call, cards):
    found = [each for each in (80, 86, 89, 90, 100, 120) if any("plain" in x for x in launched(each, call))]
    assert found == cards


@pytest.mark.parametrize(
    ("call", "kernel"),
    [
        (linear_geglu_call(DRAW, (8192, 320)), "_plain_geglu_kernel"),
        (conv_call(DRAW, (1, 512, 512, 128), 128), "plain_conv_kernel"),
        (fp8_conv_call(DRAW, (2, 64, 64, 320), 320), "plain_conv_kernel"),
        (fp8_projection_call(DRAW, (2, 64, 320), 320), "_fp8_linear_kernel"),
    ],
)
def test_a_product_that_fails_its_trial_is_left_to_pytorch(call, kernel):
    assert kernel in launched(89, call)
    with mock.patch.object(trials, "admits", return_value=False):
        assert kernel not in launched(89, call)


def test_the_first_size_compiles_all_that_any_size_needs():
    def calls(side):
        return conv_call(DRAW, (1, side, side, 128), 128), conv_call(DRAW, (1, side, side, 256), 256, zoom=2)

    used = launched(89, *calls(8), *calls(512))
    for side in (8, 512):
        with dispatch.launches_diverted(print):
            assert launched(89, *calls(side)) - {"_patches_kernel", "_conv_taps_kernel"} == used


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [89, 120])
@pytest.mark.parametrize("name", plain_cases.model_cases(64))
def test_the_loop_is_pipelined_on_the_tensor_cores(name, architecture):
    with compiling_for(architecture) as kernels:
        plain_cases.model_cases(64)[name](DRAW)()
    ptx = kernels[-1].asm["ptx"]
    assert re.search(rf"mma\.sync\S*{'e4m3' if 'fp8' in name else 'f16'}", ptx)
    assert "cp.async.cg" in ptx and "cp.async.ca" not in ptx  # The second moves less than 16 bytes.
    assert "st.global.v4" in ptx and "st.global.b16" not in ptx
    assert 2 * (kernels[-1].metadata.shared + 1024) <= 100 * 1024  # Two programs to a multiprocessor.
