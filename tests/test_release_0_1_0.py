"""A program written against release 0.1.0's manual keeps working. These tests pass on that release too."""

import dataclasses
import importlib
import logging

import pytest
import torch
from rich.table import Table
from torch import nn

import compilefast
from compilefast.api import component_reports
from compilefast.errors import FallbackError, Unsupported
from compilefast.ops import dispatch
from tests.pipelines.twins import TOLERANCE, distance, image, tiny

DEFAULTS = {
    "engine": "fused",
    "cuda_graphs": True,
    "precision": "native",
    "disable": (),
    "max_graphs": 16,
    "strict": False,
    "inductor_config": {},
}
NAMES_TO_DISABLE = (
    *("simplify", "merge_lora", "hoist_conditioning", "fold_scale", "channels_last", "conv1x1_as_gemm"),
    *("winograd_conv", "upsample_conv", "pack_projections", "geglu", "geglu_gemm", "cross_attention"),
    *("self_attention", "share_halves", "conv_gemm", "gemm_residual", "group_norm", "layer_norm"),
    *("bias_residual", "group_norm_moments", "fp8_conv", "fp8_linear"),
    *("overlap_controlnet", "host_timesteps", "image_conversion"),
)
TIMED_OPS = (
    *("bias_residual", "conv_gemm", "cross_attention", "fp8_linear", "geglu", "group_norm", "layer_norm"),
    *("linear_geglu", "self_attention", "upsample_conv", "winograd_conv"),
)


def block():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU()).eval()


@torch.no_grad()
def run(model):
    return model(torch.linspace(-1, 1, 108).view(1, 3, 6, 6))


def test_the_five_functions_with_their_keywords():
    pipe = tiny("sd15")
    expected = image(pipe, height=64, width=64)
    assert compilefast.compile(target=pipe, **DEFAULTS) is pipe
    assert compilefast.warmup(pipe=pipe, sizes=[(64, 64)], num_images_per_prompt=1) is pipe
    warm = compilefast.stats(target=pipe)
    assert distance(image(pipe, height=64, width=64), expected) < TOLERANCE

    stats = compilefast.stats(pipe)
    assert (stats.calls, stats.fast_calls, stats.compiles) == (warm.calls + 6, warm.calls + 6, warm.compiles)
    assert (stats.captures, stats.fallbacks) == (0, {}) and stats.rewrites["group_norm"] > 0
    assert isinstance(compilefast.explain(target=pipe), Table)
    reports = {report.name: report for report in component_reports(pipe)}
    assert reports.keys() == {"text_encoder", "unet", "vae.encoder", "vae.decoder"}
    assert (reports["unet"].engine, reports["unet"].stats.compiles) == ("fused", 1)
    assert reports["unet"].step_ops

    assert compilefast.restore(target=pipe) is pipe
    assert torch.equal(image(pipe, height=64, width=64), expected)
    assert compilefast.stats(pipe).calls == 0


def test_stats_are_built_compared_and_saved_by_their_six_fields():
    model = compilefast.compile(block())
    run(model)
    stats = compilefast.stats(model)
    fields = list(dataclasses.asdict(stats).items())[:6]
    names, values = zip(*fields, strict=True)
    assert names == ("calls", "fast_calls", "compiles", "captures", "rewrites", "fallbacks")
    assert values == (1, 1, 1, 0, stats.rewrites, {})
    assert importlib.import_module("compilefast.counters").Stats(*values) == stats


def test_every_name_to_disable():
    model = block()
    expected = run(model)
    torch.testing.assert_close(run(compilefast.compile(model, disable=NAMES_TO_DISABLE)), expected)
    assert (compilefast.stats(model).fast_calls, compilefast.stats(model).rewrites) == (1, {})


def test_the_inductor_engines_options():
    model = compilefast.compile(block(), engine="inductor", inductor_config={"epilogue_fusion": False})
    assert [report.engine for report in component_reports(model)] == ["inductor"]


def test_the_errors():
    model = compilefast.compile(block(), strict=True)
    model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(FallbackError):
        run(model)
    assert issubclass(FallbackError, RuntimeError) and issubclass(Unsupported, Exception)
    with pytest.raises(ValueError, match="fused, inductor"):
        compilefast.compile(block(), engine="other")
    with pytest.raises(TypeError, match="max_graphs"):
        compilefast.compile(block(), graphs=1)


def test_the_backend():
    model = block()
    torch.testing.assert_close(
        run(torch.compile(model, backend="compilefast", options={"strict": True})), run(model)
    )


def test_the_loggers(caplog):
    model = compilefast.compile(block())
    with caplog.at_level(logging.DEBUG, logger="compilefast.passes"):
        run(model)
    assert any(each.name == "compilefast.passes" and "group_norm" in each.message for each in caplog.records)
    model[0].register_forward_hook(lambda *_: None)
    run(model), run(model)
    assert [each.name for each in caplog.records if each.levelno == logging.WARNING] == ["compilefast"]


def test_the_kernel_switches():
    assert dispatch.DEPENDENT_LAUNCH is True
    assert isinstance(dispatch.why_no_kernels(torch.device("cpu")), str)
    model = block()
    expected = run(model)
    with dispatch.references_only():
        torch.testing.assert_close(run(compilefast.compile(model, strict=True)), expected)


@pytest.mark.parametrize("name", TIMED_OPS)
def test_each_op_can_be_timed(name):
    assert callable(importlib.import_module(f"bench.ops.{name}").main)
