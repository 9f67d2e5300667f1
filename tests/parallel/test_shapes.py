"""Heads, tokens and rows that do not divide, masks, and other geometries, in float64."""

import pytest
import torch
from diffusers import FluxTransformer2DModel

import compilefast
from compilefast import Parallel
from compilefast.pipelines.reports import component_reports
from tests.parallel.models import Attention, Convolutions, drawn
from tests.parallel.ranks import on_ranks

pytestmark = pytest.mark.slow


@torch.no_grad()
def check(rank, model, parallel, inputs_of):
    expected = model(*inputs_of(0))
    compilefast.compile(model, parallel=parallel, trust=[type(model)], strict=True)
    for _ in range(2):
        torch.testing.assert_close(model(*inputs_of(rank)), expected, rtol=1e-10, atol=1e-10)
    return component_reports(model)[0].step_ops


def attentions(rank, ranks):
    parallel = Parallel(sequence=ranks)
    for text in (1, 6):
        for mask in (None, (2, 1, 1, 11 + text), (1, 5, 11 + text, 11 + text), (11 + text, 11 + text)):
            shapes = (2, 11, 8), (2, text, 8), *([mask] if mask else [])
            ops = check(rank, Attention(), parallel, lambda seed, shapes=shapes: drawn(seed, *shapes))
            assert (ops["to_heads"], ops["to_tokens"], ops["fetch"]) == (1, 1, 1)
    for model in (Attention(heads=6, key_heads=2), Attention(heads=2)):
        ops = check(rank, model, parallel, lambda seed: drawn(seed, (2, 11, 8), (2, 3, 8), (14, 14)))
        assert "to_heads" not in ops
    for batch in (1, 3):
        shapes = (batch, 91, 8), (batch, 3, 8)
        ops = check(rank, Attention(heads=2, size=64), parallel, lambda seed, s=shapes: drawn(seed, *s))
        assert ops["all_keys"] == ops["self_attention"] == 1


def convolutions(rank, ranks):
    for rows in (4, 5, 9, 14, 23):
        check(rank, Convolutions(), Parallel(patches=ranks), lambda seed, h=rows: drawn(seed, (2, 4, h, 5)))


@pytest.mark.parametrize("cases", [attentions, convolutions])
@pytest.mark.parametrize("ranks", [pytest.param(3, marks=pytest.mark.exhaustive), 4])
def test_every_rank_returns_rank_0s_whole_result(cases, ranks):
    assert on_ranks(ranks, cases, ranks) == [None] * ranks


def flux_with_seven_heads(rank):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    depths = {"num_layers": 1, "num_single_layers": 1}
    model = FluxTransformer2DModel(
        in_channels=4, num_attention_heads=7, axes_dims_rope=(4, 6, 6), **sizes, **depths
    )
    shapes = (1, 25, 4), (1, 5, 8), (1, 8), (1,), (25, 3), (5, 3)  # the last rank has none of the prompt
    with torch.no_grad():
        expected = model.eval()(*(x.float() for x in drawn(0, *shapes))).sample
        compilefast.compile(model, parallel=Parallel(sequence=6), strict=True)
        torch.testing.assert_close(model(*(x.float() for x in drawn(rank, *shapes))).sample, expected)
    return component_reports(model)[0].step_ops["to_heads"]


@pytest.mark.exhaustive
def test_flux_on_six_ranks_with_heads_and_tokens_that_do_not_divide():
    assert on_ranks(6, flux_with_seven_heads) == [2] * 6
