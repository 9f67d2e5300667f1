"""The FP8 GEMMs compiled for real cards, in every tile that their launchers can pick. Needs no GPU."""

import re
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from compilefast.ops import dispatch
from tests.ops import cases
from tests.ops.fp8 import cases as fp8_cases
from tests.ops.offline import (
    CARDS,
    barriers_with_reusable_memory,
    compiling_for,
    resources,
    sums_of_unset_registers,
)

GLUON_KERNELS = {"matmul_kernel", "fp8_attention_kernel"}
CALLS = {
    "fp8_projection": lambda draw, shape: fp8_cases.fp8_projection_call(draw, shape, shape[-1]),
    "fp8_feed_forward": fp8_cases.fp8_feed_forward_call,
    "fp8_self_attention": lambda draw, shape: fp8_cases.fp8_self_attention_call(draw, (1, *shape)),
}


def kernels_of(name, architecture, rows=2048, precompiling=False):
    with (
        compiling_for(architecture) as kernels,
        mock.patch.object(dispatch, "is_precompiling", return_value=precompiling),
    ):
        CALLS[name](cases.Draw("meta", torch.float16), (rows, 640))()
    return set(kernels)


@pytest.mark.parametrize(
    "name", [*list(CALLS)[:2], pytest.param("fp8_self_attention", marks=pytest.mark.exhaustive)]
)
def test_on_hopper_every_tile_fits_and_is_compiled_at_once(name):
    compiled = kernels_of(name, 90, precompiling=True)
    used = set.union(*(kernels_of(name, 90, rows) for rows in (1, 77, 512, 1152, 2048, 4608, 8192, 100_000)))
    assert used == compiled
    for kernel in compiled:
        ptx = kernel.asm["ptx"]
        assert kernel.metadata.shared <= CARDS[90].shared_memory and resources(kernel)[1] == 0
        assert ("wgmma" in ptx) == (kernel.name in GLUON_KERNELS)
        if kernel.name in GLUON_KERNELS:
            assert not barriers_with_reusable_memory(kernel) and not sums_of_unset_registers(kernel)
        assert ptx.index("griddepcontrol.wait") < re.search(r"ld\.global|st\.global|cp\.async", ptx).start()


def test_without_gluon_the_portable_kernel_runs():
    with mock.patch.object(dispatch, "GLUON_FAILURE", "no Gluon"), compiling_for(90):
        launched = []
        with mock.patch.object(dispatch, "launch", lambda kernel, *_, **__: launched.append(kernel.__name__)):
            for name in CALLS:
                CALLS[name](cases.Draw("meta", torch.float16), (64, 320))()
    assert GLUON_KERNELS.isdisjoint(launched) and launched[-1] == "_fp8_linear_kernel"


def test_fp8_on_ada():
    kernels = [kernel for kernel in kernels_of("fp8_feed_forward", 89) if kernel.name == "_fp8_linear_kernel"]
    assert len(kernels) == 2
    for kernel in kernels:
        assert kernel.metadata.shared <= CARDS[89].shared_memory and resources(kernel)[1] == 0
        assert re.search(r"mma\.sync\S*e4m3", kernel.asm["ptx"])
