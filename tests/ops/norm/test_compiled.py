"""The transformers' row kernels compiled for real cards, in bf16 and at real widths. Needs no GPU."""

import re
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from tests.ops.cases import Draw
from tests.ops.fp8.cases import fp8_activated_call, fp8_residual_norm_call
from tests.ops.norm.cases import gated_residual_call, patch_moments_call, residual_norm_call
from tests.ops.offline import compiling_for, resources

# The call, its width, and a card.
CALLS = {
    "flux": (partial(residual_norm_call, form="flux"), 3072, 90),
    "wan": (partial(residual_norm_call, form="wan"), 1536, 80),
    "sandwich": (partial(gated_residual_call, form="z-image"), 3840, 90),
    "fp8 norm": (partial(fp8_residual_norm_call, form="z-image"), 3840, 89),
    "fp8 gelu": (partial(fp8_activated_call, activation="gelu_tanh", head=3072), 12288, 90),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_kernel_serves_every_size_and_moves_whole_vectors(name):
    build, width, architecture = CALLS[name]
    with compiling_for(architecture) as kernels:
        for images, tokens in [(1, 4096), (2, 333), (3, 1), (16, 16)]:
            build(Draw("meta", torch.bfloat16), (images, tokens, width))()
    (kernel,) = set(kernels)
    ptx = kernel.asm["ptx"]
    assert resources(kernel)[1] == 0
    assert set(re.findall(r"ld\.global(\S*)", ptx)) == {".v4.b32"}
    assert not re.search(r"st\.global\.(b8|b16)", ptx)
    assert kernel.metadata.shared <= 1024  # for reductions: no tile changes its layout
    if architecture == 90:
        assert ptx.index("griddepcontrol.wait") < re.search(r"ld\.global|st\.global", ptx).start()


def test_a_patchs_moments_take_the_same_kernels_at_every_size_and_step():
    with compiling_for(90) as kernels:
        for shape, is_stale in [((1, 64, 256, 320), False), ((2, 5, 7, 1280), True)]:
            patch_moments_call(Draw("meta", torch.float16), shape, is_stale=is_stale)()
    ours = [kernel for kernel in set(kernels) if re.search("pool|join", kernel.name)]
    assert len(ours) == 2
    for kernel in ours:
        ptx = kernel.asm["ptx"]
        assert resources(kernel)[1] == 0
        assert ptx.index("griddepcontrol.wait") < re.search(r"ld\.global|st\.global", ptx).start()
