"""What the Gluon GEGLU kernel needs beyond the checks that every op gets."""

import pytest
import torch

pytest.importorskip("triton")

from compilefast.ops import dispatch
from compilefast.ops.linear import overlapped_geglu
from tests.ops.cases import Draw, linear_geglu_call
from tests.ops.offline import (
    CARDS,
    barriers_with_reusable_memory,
    compiling_for,
    resources,
    sums_of_unset_registers,
    variants_for,
)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_tile_fits_and_its_products_overlap(dtype):
    with compiling_for(90) as kernels, dispatch.launches_diverted(print):
        linear_geglu_call(Draw("meta", dtype), (64, 640))()
    assert len(set(kernels)) == len(overlapped_geglu.TILES)
    for kernel in kernels:
        assert kernel.metadata.shared <= CARDS[90].shared_memory and resources(kernel)[1] == 0
        assert not barriers_with_reusable_memory(kernel) and not sums_of_unset_registers(kernel)
        # Short of registers, ptxas waits after every instruction.
        sass = kernel.asm["sass"]
        assert 0 < 2 * sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA")


def test_one_layer_precompiles_for_every_width_and_size():
    draw = Draw("meta", torch.float16)
    with variants_for(90) as first, dispatch.launches_diverted(print):
        linear_geglu_call(draw, (1, 320))()
    with variants_for(90) as later:
        for shape in ((7, 320), (512, 1280), (2048, 1280), (8192, 640)):
            linear_geglu_call(draw, shape)()
    assert later == first and len(first) == len(overlapped_geglu.TILES)


@pytest.mark.parametrize(("rows", "columns"), [(256, 80), (512, 80), (1152, 128), (2048, 128)])
def test_the_narrow_tile_is_for_launches_whose_waves_it_fills(rows, columns):
    assert overlapped_geglu.choose_tile(rows, 5120, 132).columns == columns
