"""`norm_rope`'s reference, the operands that its kernel declines, and that kernel compiled for real cards."""

import re
from unittest import mock

import pytest
import torch

from compilefast.ops.attention.norm_rope import Stream, norm_rope
from tests.ops.attention.norm_rope_cases import ODD_CASES, norm_rope_call, transformer_calls
from tests.ops.cases import Draw, exact_outputs

pytest.importorskip("triton")

from tests.ops.offline import compiling_for, resources


@pytest.mark.parametrize("name", ODD_CASES)
def test_reference_follows_the_formula_and_returns_fresh_tensors(name):
    call = ODD_CASES[name](Draw("cpu", torch.float64, sliced=1))
    inputs = {arg.untyped_storage().data_ptr() for arg in call.args if torch.is_tensor(arg)}
    for output, exact in zip(call(), exact_outputs(call), strict=True):
        torch.testing.assert_close(output, exact)
        assert output.is_contiguous() and output.untyped_storage().data_ptr() not in inputs


def kernels_of(name, architecture, tokens=4096):
    build, counts, options = transformer_calls(tokens)[name]
    call = build(Draw("meta", torch.bfloat16), counts, **options)
    with compiling_for(architecture) as kernels, mock.patch.object(torch.Tensor, "clone", None):
        call()
    return kernels


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("flux-double", 80),
        ("wan", 90),
        *(pytest.param(name, 89, marks=pytest.mark.slow) for name in ("sd35", "cogvideox", "qwen3")),
    ],
)
def test_one_launch_with_no_copy_that_moves_16_bytes_at_a_time(name, architecture):
    (kernel,) = kernels_of(name, architecture)
    ptx = kernel.asm["ptx"]
    assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) == {"ld.global.v4.b32", "st.global.v4.b32"}
    assert resources(kernel)[1] == 0 and kernel.metadata.shared <= 64  # for a sum across warps
    if architecture == 90:
        assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global")


def test_a_new_size_compiles_nothing():
    assert (
        len({kernel for tokens in (1, 7, 16, 4096) for kernel in kernels_of("flux-double", 80, tokens)}) == 1
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s._replace(k_weight=None),
        lambda s: s._replace(q_bias=s.q_weight, k_bias=s.k_weight),
        lambda s: s._replace(q_weight=s.q_weight.float()),
        lambda s: s._replace(cos=s.cos.double(), sin=s.sin.double()),
        lambda s: s._replace(cos=s.cos[..., :8], sin=s.sin[..., :8]),
        lambda s: s._replace(sin=s.sin[:, :1]),
        lambda s: s._replace(v=s.v.float()),
    ],
)
def test_streams_that_differ_take_the_reference(change):
    *operands, form = norm_rope_call(Draw("cpu", torch.float16), (2, 3), (2, 2, 2), 16).args
    first, second = Stream(*operands[:9]), Stream(*operands[9:])
    with compiling_for(90) as kernels:
        outputs = norm_rope(*first, *change(second), form)
    assert not kernels and [output.shape for output in outputs] == [(1, 5, 32)] * 3
