"""The passes on causal 3-D convolutions, and on what lies between them in a video VAE."""

import copy

import pytest
import torch
import torch.nn.functional as F

import compilefast
from compilefast.bench.models.components import build_component
from compilefast.graph.record import record
from compilefast.ops.conv.causal_conv import causal_conv
from compilefast.passes import run_passes
from tests.passes.helpers import compiled, matches, randn, step_ops

VIDEO, CACHE, WEIGHT = (2, 4, 3, 5, 6), (2, 4, 2, 5, 6), (4, 4, 3, 3, 3)


@pytest.mark.parametrize("cached", [1, 2])
def test_cache_padding_bias_and_residual_join_the_convolution(cached):
    def block(weight, bias, x, cache):
        frames = F.pad(torch.cat([cache[:, :, -cached:], x], 2), (1, 1, 1, 1, 2 - cached, 0))
        return (F.conv3d(frames, weight, bias) + x).sum()

    assert step_ops(block, randn(WEIGHT, (4,)), randn(VIDEO, CACHE)) == {"causal_conv": 1, "sum": 1}


@pytest.mark.parametrize(("frames", "taps"), [(1, 1), (2, 2), (4, 3)])
def test_taps_that_meet_only_zeros_are_dropped(frames, taps):
    def first(weight, x):
        return F.conv3d(F.pad(x, (0, 0, 0, 0, 2, 0)), weight, padding=(0, 1, 1))

    weights, inputs = randn(WEIGHT), randn((1, 4, frames, 5, 6))
    assert matches("causal_conv", first, weights, inputs) == 1
    graph = record(lambda x: first(*weights, x), weights, inputs).graph
    run_passes(graph, ())
    (call,) = [node for node in graph.nodes if node.target is causal_conv]
    assert call.args[3].meta["spec"].shape[1] == taps


def test_a_pointwise_convolution_is_a_linear_layer():
    ops = step_ops(lambda w, b, x: F.conv3d(x, w, b).sum(), randn((7, 4, 1, 1, 1), (7,)), randn(VIDEO))
    assert ops == {"linear": 1, "sum": 1}


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda w, x: F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0), mode="replicate"), w),
        lambda w, x: F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0), value=1.0), w),
        lambda w, x: F.conv3d(F.pad(x, (2, 0, 1, 1, 2, 0)), w),
        lambda w, x: F.conv3d(F.pad(x, (1, 1, 1, 1, 3, 0)), w),
        lambda w, x: F.conv3d(F.pad(x, (1, 1, 1, 1, 1, 1)), w),
        lambda w, x: F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0)), w, stride=(2, 1, 1)),
        lambda w, x: F.conv3d(x, w, padding=1),
    ],
)
def test_other_convolutions_are_left_alone(near_miss):
    assert matches("causal_conv", near_miss, randn(WEIGHT), randn(VIDEO)) == 0


@pytest.mark.parametrize(
    ("norm", "count"),
    [
        (lambda w, x: F.silu(F.normalize(x, dim=1) * 2.0 * w + 0.0), 1),
        (lambda w, x: F.normalize(x, dim=1, eps=2.0) * w + w, 1),
        (lambda w, x: F.normalize(x, dim=2) * w, 0),
        (lambda w, x: F.normalize(x, p=1, dim=1) * w, 0),
        (lambda w, x: F.normalize(x, dim=1) * w.view(4), 0),
    ],
)
def test_the_norm_over_channels_is_one_op(norm, count):
    assert matches("channel_norm", norm, randn((4, 1, 1, 1)), randn((2, 4, 3, 5, 4))) == count


def test_a_returned_cache_is_no_view_of_a_whole_activation():
    def layer(weight, x, cache):
        y = F.conv3d(x, weight, padding=(0, 1, 1))
        return y[:, :, -2:].clone(), torch.cat([cache, y], 2), x * 2

    program = compiled(layer, randn(WEIGHT), randn((2, 4, 6, 5, 6), CACHE))
    assert program.rewrites["lay_out_videos"] == 2 and "cat" not in program.stages.step_ops


@pytest.mark.parametrize(("mode", "casts"), [("nearest-exact", 0), ("bilinear", 2)])
def test_only_nearest_upsampling_loses_its_casts(mode, casts):
    def upsample(x):
        return F.interpolate(x.double(), scale_factor=2.0, mode=mode).type_as(x)

    assert step_ops(upsample, [], [torch.randn(1, 2, 3, 4)]).get("to", 0) == casts


def test_exact_nearest_upsampling_joins_its_convolution():
    def upsample(weight, x):
        return F.conv2d(F.interpolate(x, scale_factor=2.0, mode="nearest-exact"), weight, padding=1)

    assert matches("upsample_conv", upsample, randn((4, 4, 3, 3)), randn((1, 4, 16, 17))) == 1


def test_a_lone_head_cut_from_one_projection_reaches_the_attention_kernels():
    def attention(qkv):
        return F.scaled_dot_product_attention(*qkv.chunk(3, -1))

    assert matches("self_attention", attention, [], randn((2, 1, 5, 3 * 384))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_causal_decoder_is_replayed_whole_and_leaves_its_cache_as_eager_does(mode, device):
    eager = build_component("vae-wan", device, tiny=True, dim_mult=[1, 2], temperal_downsample=[True]).decoder
    fast, caches = compilefast.compile(copy.deepcopy(eager)), ([None] * 16, [None] * 16)
    for latent in torch.randn(4, 1, 16, 1, 4, 6, device=device):
        with mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected, found = (
                [model(latent, cache, [0]), *cache]
                for model, cache in zip((eager, fast), caches, strict=True)
            )
        for mine, theirs in zip(found, expected, strict=True):
            if torch.is_tensor(theirs):
                torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-4)
                assert (mine.stride(), mine.is_inference()) == (theirs.stride(), theirs.is_inference())
            else:
                assert mine == theirs
    stats = compilefast.stats(fast)
    assert (stats.fast_calls, stats.fallbacks) == (4, {}) and stats.compiles <= 3
    assert {"causal_conv", "channel_norm", "lay_out_videos"} <= set(stats.rewrites)
