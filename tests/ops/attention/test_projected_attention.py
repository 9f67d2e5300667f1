"""What the Gluon cross-attention needs beyond the checks that every op gets."""

import pytest
import torch

pytest.importorskip("triton")

from compilefast.ops.attention.projected_attention import GROUPS, choose_pieces
from tests.ops.cases import Draw, attention_call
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
def test_it_fits_and_its_products_overlap(dtype):
    with compiling_for(90) as kernels:
        attention_call(Draw("meta", dtype), 2, 1024, 20, 64, depth=1280)()
    (kernel,) = kernels
    assert kernel.metadata.shared <= CARDS[90].shared_memory and resources(kernel)[1] == 0
    assert not barriers_with_reusable_memory(kernel) and not sums_of_unset_registers(kernel)
    # Short of registers, ptxas waits after every instruction. The source has six waits for a warpgroup.
    assert kernel.asm["sass"].count("WARPGROUP.DEPBAR") in range(1, 6 * GROUPS + 1)


@pytest.mark.parametrize(
    ("architecture", "name"), [(90, "projected_cross_attention_kernel"), (89, "_cross_attention_kernel")]
)
def test_one_kernel_serves_every_wide_layer_and_size(architecture, name):
    with variants_for(architecture) as variants:
        for batch, queries, heads in ((1, 1, 10), (2, 1024, 20), (16, 4096, 24)):
            attention_call(Draw("meta", torch.float16), batch, queries, heads, 64, depth=heads * 64)()
    assert [found for found, _ in variants] == [name]


def test_a_piece_has_a_block_and_at_most_one_for_each_warpgroup():
    for pairs in (1, 10, 20, 133):
        for blocks in (*range(1, 20), 64, 145):
            assert blocks / GROUPS <= choose_pieces(pairs, blocks, 132) <= blocks
    assert 20 * choose_pieces(20, 16, 132) == 120  # SDXL's widest layers take one wave.
