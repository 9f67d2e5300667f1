"""Whatever the rules send to a card compiles for it, and fits its shared memory and registers."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from compilefast.ops import dispatch, fp8, toolchain
from tests.ops import cases, models, plain_cases
from tests.ops.catalog import model_cases
from tests.ops.fp8 import cases as fp8_cases
from tests.ops.offline import CARDS, compiling_for, resources, sums_of_unset_registers

MAX_STACK = 64  # bytes a thread: a few addresses, parked outside the loops
DRAW = cases.Draw("meta", torch.float16)


def misfits(architecture, run, card=None):
    """With launches diverted, an op asks for every tile that another size could take."""
    with compiling_for(architecture, card) as kernels, dispatch.launches_diverted(print):
        run()
    assert kernels
    if architecture == 90:
        assert {kernel.name for kernel in set(kernels) if sums_of_unset_registers(kernel)} == set()
    found = {(kernel.name, kernel.metadata.shared, resources(kernel)[1]) for kernel in set(kernels)}
    return [each for each in found if each[1] > CARDS[architecture].shared_memory or each[2] > MAX_STACK]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "call"),
    [
        (86, plain_cases.plain_conv_call(DRAW, (1, 512, 512, 128), 128)),
        (100, cases.attention_call(DRAW, 2, 1024, 20, 64)),
        (120, fp8_cases.fp8_projection_call(DRAW, (2, 1024, 1280), 3840)),
    ],
)
def test_a_sample_fits(architecture, call):
    assert misfits(architecture, call) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", CARDS)
def test_every_op_fits_at_the_published_widths(architecture):
    def run():
        for name, case in model_cases(64).items():
            if CARDS[architecture].has_fp8 or "fp8" not in name:
                case(DRAW)()

    found = misfits(architecture, run)
    if found == [("self_attention_kernel", 215596, 80)]:
        pytest.xfail("heads of 72 spill 80 bytes, but two warpgroups, which spill none, are 5% slower")
    assert found == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", models.SIDES)
@pytest.mark.parametrize("architecture", CARDS)
def test_every_kernel_of_an_image_fits(architecture, model, monkeypatch):
    def run():
        for precision in ("native", "fp8") if CARDS[architecture].has_fp8 else ("native",):
            models.run_image(model, precision=precision)

    monkeypatch.setattr(fp8, "why_unfit", lambda device=None: None)
    found = misfits(architecture, run)
    if found == [("conv_kernel", 196672, 112)] and not toolchain.IS_TESTED_RELEASE:
        pytest.xfail("Triton 3.8 spills 112 bytes in Hopper's convolution in bf16, and 3.6 none")
    assert found == []


@pytest.mark.exhaustive
def test_a_hopper_can_run_an_ada_card_s_kernels(monkeypatch):
    monkeypatch.setattr(fp8, "why_unfit", lambda device=None: None)
    for precision in ("native", "fp8"):
        assert misfits(90, partial(models.run_image, "sd15", precision=precision), CARDS[89]) == []
