"""The ops of video VAEs: their references, and their kernels compiled with no GPU."""

import re

import pytest
import torch

from compilefast.ops.conv.transpose import laid_out
from tests.ops.cases import Draw, exact_outputs
from tests.ops.conv import video_cases


@pytest.mark.parametrize("name", video_cases.ODD_CASES)
def test_reference_follows_the_formula(name):
    call = video_cases.ODD_CASES[name](Draw("cpu", torch.float64, sliced=1))
    torch.testing.assert_close(call(), exact_outputs(call))


def test_a_video_gets_the_strides_that_were_asked_for():
    video, strides = torch.randn(1, 2, 3, 4, 8).movedim(-1, 1), (192, 12, 96, 4, 1)
    copy = laid_out(strides, video)
    assert copy.stride() == strides and torch.equal(copy, video)


@pytest.mark.exhaustive
@pytest.mark.parametrize("index", range(len(video_cases.model_cases(64))))
def test_kernels_fit_a_hopper_and_serve_every_size(index):
    pytest.importorskip("triton")
    from tests.ops.offline import CARDS, compiling_for, resources

    found = []
    for side in (64, 25):
        with compiling_for(90) as kernels:
            list(video_cases.model_cases(side).values())[index](Draw("meta", torch.bfloat16))()
        found.append(set(kernels))
    assert found[0] and found[0] == found[1]
    for kernel in found[0]:
        ptx = kernel.asm["ptx"]
        assert kernel.metadata.shared <= CARDS[90].shared_memory and resources(kernel)[1] == 0
        assert ptx.index("griddepcontrol.wait") < re.search(r"ld\.global|st\.global|cp\.async", ptx).start()
        if "conv" in kernel.name:  # A product runs while the next step's operands are awaited.
            assert re.search(r"wgmma\.wait_group\.sync\.aligned [12]", ptx)
        else:
            assert set(re.findall(r"(?:ld|st)\.global(\S*)", ptx)) == {".v4.b32"}
