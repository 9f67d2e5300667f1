"""Each kernel compiled for real cards, with the tiles that its launcher picks. Needs no GPU."""

import re

import pytest
import torch

pytest.importorskip("triton")

from tests.ops import cases
from tests.ops.offline import CARDS, compiling_for, resources

# Of each kernel, the variants that ask most of a card. `size` stands for batch, height and width.
CALLS = {
    "group_norm": lambda draw, size: cases.group_norm_call(draw, (size % 3 + 1, size, size, 640)),
    "skip_group_norm": lambda draw, size: cases.skip_group_norm_call(draw, (2, size, size, 320), tail=320),
    "layer_norm": lambda draw, size: cases.skip_layer_norm_call(draw, (size, size, 1280)),
    "bias_residual": lambda draw, size: cases.bias_residual_call(draw, (size, size, 320)),
    "geglu": lambda draw, size: cases.geglu_call(draw, (size, size, 1280)),
    "shallow_geglu": lambda draw, size: cases.linear_geglu_call(draw, (size, size, 320)),
    "deep_geglu": lambda draw, size: cases.linear_geglu_call(draw, (size, size, 1280)),
    "attention": lambda draw, size: cases.attention_call(draw, size, size, 8, 160, keys=min(size, 77)),
    "projected_attention": lambda draw, size: cases.attention_call(draw, size, size, 8, 40, depth=320),
    "phase_weights": lambda draw, size: cases.phase_weights_call(draw, size, 640),
    "interleave": lambda draw, size: cases.interleave_call(draw, (size, size, size, 640)),
}


def kernels_of(name, architecture, size=64):
    with compiling_for(architecture) as kernels:
        CALLS[name](cases.Draw("meta", torch.float16), size)()
    assert kernels
    return set(kernels)


@pytest.mark.parametrize("architecture", [80, 89, 90])
@pytest.mark.parametrize("name", CALLS)
def test_fits_the_card_and_moves_16_bytes_at_a_time(name, architecture):
    (kernel,) = kernels_of(name, architecture)
    ptx = kernel.asm["ptx"]
    assert kernel.metadata.shared <= CARDS[architecture].shared_memory
    assert resources(kernel)[1] <= 64  # GroupNorm, held to two programs an SM, parks a few addresses.
    if kernel.name == "_plain_geglu_kernel":
        # Its operands come by asynchronous copies. Each thread itself loads just one value of the bias.
        assert set(re.findall(r"cp\.async\.c\S+ [^,]+,[^,]+, (\w+)", ptx)) == {"0x10"}
        assert re.findall(r"ld\.global\S*", ptx) == ["ld.global.b16"]
        assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}
    elif "cp.async.bulk.tensor" not in ptx:
        assert "ld.global.v4.b32" in ptx and "st.global.v4.b32" in ptx
        assert not re.search(r"(ld|st)\.global\.b16", ptx)
    if architecture == 90:
        assert ("wgmma" in ptx) == name.endswith(("_geglu", "attention"))
        assert ptx.index("griddepcontrol.wait") < re.search(r"ld\.global|st\.global|cp\.async", ptx).start()
    else:
        assert "griddepcontrol" not in ptx


@pytest.mark.parametrize("name", CALLS)
def test_a_new_size_compiles_nothing(name):
    assert len(set.union(*(kernels_of(name, 90, size) for size in (1, 7, 16, 64, 2000)))) == 1
