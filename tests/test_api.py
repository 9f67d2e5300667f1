import dataclasses
import subprocess
import sys

import pytest
import torch
from torch import nn

import compilefast
from tests.pipelines.twins import image, tiny


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"engin": "fused"}, TypeError, "unknown option 'engin'.*engine, cuda_graphs"),
        ({"engine": "tensorrt"}, ValueError, "unknown engine 'tensorrt'.*fused, inductor"),
        ({"precision": "int4"}, ValueError, "unknown precision 'int4'.*native"),
        ({"precision": "fp8", "engine": "inductor"}, ValueError, "'fp8' needs engine='fused'"),
        ({"disable": ["geglu", "groupnorm"]}, ValueError, "unknown pass 'groupnorm'.*group_norm"),
        ({"disable": 3}, ValueError, "unknown pass 3"),
        ({"max_graphs": 0}, ValueError, "max_graphs must be"),
        ({"strict": "no"}, TypeError, "strict must be True or False"),
        (
            {"engine": "inductor", "inductor_config": {"fast": 1}},
            ValueError,
            "unknown Inductor option 'fast'",
        ),
        ({"inductor_config": {"conv_1x1_as_mm": True}}, ValueError, "needs engine='inductor'"),
    ],
)
def test_bad_options_leave_the_pipeline_untouched(options, error, message):
    pipe = tiny("sd15")
    attributes = dict(vars(pipe.unet))
    with pytest.raises(error, match=message):
        compilefast.compile(pipe, **options)
    assert vars(pipe.unet) == attributes


@pytest.mark.parametrize("function", ["compile", "restore", "stats", "explain", "warmup"])
def test_something_that_is_no_pipeline(function):
    with pytest.raises(TypeError, match=r"diffusers pipeline.*not str"):
        getattr(compilefast, function)("stabilityai/sdxl")


def test_a_component_that_torch_has_compiled():
    pipe = tiny("sd15")
    pipe.unet = torch.compile(pipe.unet)
    with pytest.raises(ValueError, match="unet is already compiled"):
        compilefast.compile(pipe)
    assert compilefast.stats(pipe.text_encoder).calls == 0
    assert "Nothing here is compiled" in repr(compilefast.explain(pipe))


@pytest.mark.parametrize("sizes", [(64, 64), [(64, 60)], [(0, 64)], [(64,)]])
def test_bad_warmup_sizes(sizes):
    with pytest.raises(ValueError, match=r"\(height, width\) pairs"):
        compilefast.warmup(tiny("sd15"), sizes)


def test_stats_and_explain():
    pipe = compilefast.compile(tiny("sd15"), disable="geglu_gemm")
    for layer in pipe.vae.decoder.modules():
        layer.register_forward_hook(lambda *_: None)
    image(pipe)
    stats = compilefast.stats(pipe)
    assert (stats.calls, stats.fast_calls, stats.compiles, stats.captures) == (6, 5, 2, 0)
    assert stats.rewrites["geglu"] == 4
    assert list(stats.fallbacks.values()) == [1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.calls = 0
    shown = repr(compilefast.explain(pipe))
    assert all(text in shown for text in ("vae.decoder", "3 of 3 fast", "geglu: 4", "custom Python"))


def test_a_single_model_of_torch_layers():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Flatten()).eval()
    x = torch.randn(2, 3, 6, 6)
    with torch.no_grad():
        expected = model(x)
        assert compilefast.compile(model, strict=True) is model
        torch.testing.assert_close(model(x), expected)
    assert compilefast.stats(model).rewrites["group_norm"] == 1


@pytest.mark.slow
def test_importing_changes_nothing_and_the_backend_needs_no_import():
    script = """
import sys, torch, torch._dynamo.config as dynamo, torch._inductor.config as inductor
def settings():
    return dynamo.get_config_copy(), inductor.get_config_copy(), torch.backends.cudnn.benchmark
before = settings()
assert "compilefast" not in sys.modules
with torch.no_grad():
    assert torch.compile(lambda x: x + 1, backend="compilefast")(torch.ones(1)).item() == 2
assert "compilefast.backend" in sys.modules and settings() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
