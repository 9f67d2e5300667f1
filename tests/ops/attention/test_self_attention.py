"""What the self-attention kernels need beyond the checks that every op gets."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from compilefast.ops import dispatch
from compilefast.ops.attention import self_attention, self_attention_kernel
from tests.ops.attention import cases as attention_cases
from tests.ops.cases import Draw, attention_call, check_kernel, exact_outputs, relative_error
from tests.ops.offline import (
    CARDS,
    barriers_with_reusable_memory,
    compiling_for,
    resources,
    sums_of_unset_registers,
)

CALLS = {
    "guided": lambda draw, size: attention_cases.guided_attention_call(draw, size * 2, size, 8, 40),
    "wide": lambda draw, size: attention_cases.wide_attention_call(draw, size % 3 + 1, size * 9),
}


def kernels_of(name, architecture=90, size=64):
    with compiling_for(architecture) as kernels:
        CALLS[name](Draw("meta", torch.float16), size)()
    return set(kernels)


@pytest.mark.parametrize("name", CALLS)
def test_fits_hopper_and_a_new_size_compiles_nothing(name):
    kernels = set.union(*(kernels_of(name, size=size) for size in (1, 7, 16, 2000)))
    assert len(kernels) == 2
    for kernel in kernels:
        ptx = kernel.asm["ptx"]
        assert kernel.metadata.shared <= CARDS[90].shared_memory and resources(kernel)[1] <= 64
        assert "griddepcontrol.wait" in ptx
        assert kernel.name != "self_attention_kernel" or not barriers_with_reusable_memory(kernel)
        # Triton's own named barriers must stay clear of those that order the warpgroups.
        assert max(map(int, re.findall(r"bar(?:rier)?\.sync\s+(\d+)", ptx)), default=0) < 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("head_size", self_attention.TILES)
def test_each_head_size_fits_and_its_products_overlap(head_size):
    call = attention_cases.self_attention_call(Draw("meta", torch.bfloat16), 1, 64, 2, head_size)
    with compiling_for(90) as kernels, dispatch.launches_diverted(print):
        call()
    *short, kernel = kernels
    assert len(short) == (head_size == 64)
    assert kernel.metadata.shared <= CARDS[90].shared_memory and not barriers_with_reusable_memory(kernel)
    # Short of registers, ptxas waits after every instruction. The source has four waits for a warpgroup.
    assert kernel.asm["sass"].count("WARPGROUP.DEPBAR") in range(1, 13)


@pytest.mark.parametrize("architecture", [89, 90])
def test_padded_attention_fits_and_a_new_size_compiles_nothing(architecture):
    with compiling_for(architecture) as kernels:
        for batch, queries, keys in ((1, 1, 81), (2, 4096, 300), (16, 16, 512)):
            draw, spans = Draw("meta", torch.float16), [(0, 1)] * batch
            attention_cases.padded_attention_call(draw, batch, queries, 16, 72, keys, spans)()
    assert len(kernels) == 3
    (kernel,) = set(kernels)
    assert kernel.metadata.shared <= CARDS[architecture].shared_memory and resources(kernel)[1] == 0
    assert architecture != 90 or not sums_of_unset_registers(kernel)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head_size", range(8, 161, 8))
def test_the_assembler_gets_the_cross_attentions_right_at_every_head_size(head_size, dtype):
    draw = Draw("meta", dtype)
    with compiling_for(90) as kernels:
        attention_call(draw, 1, 64, 2, head_size)()
        attention_cases.padded_attention_call(draw, 1, 64, 2, head_size, 300, [(0, 1)])()
    assert kernels and not any(map(sums_of_unset_registers, kernels))


@pytest.mark.gpu
def test_padded_attention_reads_no_value_after_the_last_key_that_counts():
    call = attention_cases.padded_attention_call(Draw("cuda", torch.bfloat16), 1, 200, 2, 72, 300, [(0, 70)])
    (expected,) = check_kernel(call)
    call.args[2][:, 70:] = torch.nan
    assert torch.equal(call()[0], expected)


@pytest.mark.parametrize("name", CALLS)
def test_other_cards_run_the_reference(name):
    assert not kernels_of(name, 80) and not kernels_of(name, 89)


def test_without_gluon_the_reference_runs():
    with mock.patch.object(dispatch, "GLUON_FAILURE", "no Gluon"):
        assert not kernels_of("guided")


def test_an_odd_batch_precompiles_the_comparison():
    call = attention_cases.self_attention_call(Draw("meta", torch.float16), 1, 64, 8, 40)
    with compiling_for(90) as kernels:
        self_attention.guided_self_attention(*call.args)
        assert len(kernels) == 1
        with dispatch.launches_diverted(print):
            self_attention.guided_self_attention(*call.args)
        assert len(kernels) == 3


def test_a_size_that_goes_to_the_library_precompiles_the_kernel():
    call = attention_cases.self_attention_call(Draw("meta", torch.float16), 2, 4096, 10, 64)
    with compiling_for(90), mock.patch.object(dispatch, "launch") as launch:
        call()
        assert not launch.called
        with dispatch.launches_diverted(print):
            call()
        assert launch.called


@pytest.mark.parametrize(("batch", "tokens", "is_short"), [(1, 256, True), (2, 144, True), (2, 1024, False)])
def test_few_queries_take_the_short_kernel(batch, tokens, is_short):
    args = attention_cases.self_attention_call(Draw("meta", torch.float16), batch, tokens, 20, 64).args
    with compiling_for(90) as kernels:
        self_attention.self_attention(*args)
    (kernel,) = kernels
    assert ("short" in kernel.name) == is_short
    assert not is_short or (resources(kernel)[1] == 0 and not sums_of_unset_registers(kernel))


def test_a_share_of_the_queries_compiles_nothing_and_has_waves_of_its_own():
    draw = Draw("meta", torch.float16)
    with compiling_for(90) as kernels:
        attention_cases.self_attention_call(draw, 1, 64, 8, 40)()
        attention_cases.share_attention_call(draw, 1, 16, 333, 8, 40)()
    assert len(kernels) == 2 and len(set(kernels)) == 1
    shares = (20, 1024, 4096), (10, 4096, 16384), (10, 8192, 16384)
    assert [self_attention.library_is_faster(*share, 64, 132) for share in shares] == [False, False, True]


@pytest.mark.parametrize(("tokens", "grids"), [(16384, [128, 128]), (65536, [128] * 8), (625, [10])])
def test_wide_attention_holds_the_odds_of_one_wave(tokens, grids):
    with compiling_for(90), mock.patch.object(dispatch, "launch") as launch:
        attention_cases.wide_attention_call(Draw("meta", torch.float16), 1, tokens)()
    assert [call.args[1][0] for call in launch.call_args_list[1::2]] == grids


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("multiprocessors", [4, 114, 132])
def test_pieces_cover_each_block_once_and_come_largest_first(multiprocessors, groups):
    scalars = SimpleNamespace(where=lambda test, yes, no: yes if test else no, maximum=max, minimum=min)
    with mock.patch.object(self_attention_kernel, "gl", scalars):
        for heads in (1, 5, 16, 40, 133):
            for blocks in (*range(1, 20), 36, 64, 145):
                pieces = self_attention.choose_pieces(heads, blocks * 64, groups, multiprocessors)
                each, extra = divmod(pieces, heads)
                cuts = heads, heads, blocks, each, extra, -(-blocks // each)
                found = [self_attention_kernel.locate.fn(piece, cuts)[1:] for piece in range(pieces)]
                covered = sorted((head, first + i) for head, first, size in found for i in range(size))
                assert covered == [(head, block) for head in range(heads) for block in range(blocks)]
                full = [size == groups for *_, size in found]
                assert full == sorted(full, reverse=True) and max(size for *_, size in found) <= groups


@pytest.mark.gpu
@pytest.mark.parametrize("sharpness", [4.0, 300.0])
def test_large_scores(sharpness):
    draw = Draw("cuda", torch.float16)
    check_kernel(attention_cases.self_attention_call(draw, 2, 1000, 8, 40, sharpness))
    check_kernel(attention_cases.wide_attention_call(draw, 2, 9000, sharpness=sharpness))


@pytest.mark.gpu
def test_a_replay_compares_the_halves_again():
    call = attention_cases.guided_attention_call(Draw("cuda", torch.float16), 2, 4096, 8, 40)
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (replayed,) = call()
    for change in (0, 1, 0):
        call.args[2][1, 2000] = call.args[2][0, 2000] + change
        graph.replay()
        assert torch.equal(replayed, self_attention.self_attention(*call.args))
        assert torch.equal(*replayed) == (not change)


@pytest.mark.gpu
def test_equal_halves_are_found_and_only_one_is_computed():
    q, k, v, *rest = attention_cases.guided_attention_call(Draw("cuda", torch.float16), 2, 700, 8, 40).args
    differences = self_attention.compare_halves(q, k, v)
    assert not differences.any()
    expected = self_attention.self_attention(q, k, v, *rest)
    v[1] = torch.nan
    assert torch.equal(self_attention._launch(q, k, v, *rest, differences), expected)


@pytest.mark.gpu
def test_indexes_past_2_to_the_31():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GB of free GPU memory")
    call = attention_cases.guided_attention_call(Draw("cuda", torch.float16), 6600, 256, 20, 64, differing=2)
    last = call._replace(args=(*(operand[-1:] for operand in call.args[:3]), *call.args[3:]))
    (output,), (exact,) = call(), exact_outputs(last)
    reference = self_attention.self_attention_reference(*last.args)
    assert output.numel() > 2**31
    assert relative_error(output[-1:], exact) <= 2 * relative_error(reference, exact)
