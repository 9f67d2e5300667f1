"""Sketches tell a pipeline's kernels before its models have run."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import compilefast
from compilefast.bench import models as pipelines
from compilefast.ops import dispatch, precompile
from compilefast.ops.compilers import pool
from compilefast.options import Options
from compilefast.pipelines import forecast
from compilefast.pipelines.sketches import Turn, sketch_of
from tests.ops import models
from tests.ops.compilers.test_pool import GPU, cache, launches_of  # noqa: F401
from tests.ops.offline import CARDS


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [90, 89])
@pytest.mark.parametrize("model", ["sd15", "sdxl"])
def test_sketches_ask_for_a_first_images_kernels_and_few_others(model, architecture, cache, monkeypatch):  # noqa: F811
    def sketched():
        for name in ("clip-l", *["clip-g"] * (model == "sdxl"), f"unet-{model}", "vae"):
            sketch = sketch_of(models.build_component(name, "meta", torch.float16))
            for call in forecast.calls_of(forecast.Plan(sketch, torch.float16, Options())):
                call()

    monkeypatch.setattr(dispatch, "_nvidia_card", lambda device: CARDS[architecture])
    expected, launched = (
        {variant.name for variant, _ in launches_of(run)}
        for run in (sketched, lambda: models.run_image(model))
    )
    assert launched <= expected and len(expected - launched) <= 2


def test_a_pipeline_is_forecast_once_for_each_cache_and_through_nobodys_code(cache, monkeypatch):  # noqa: F811
    def errands():
        compilefast.compile(pipe)
        return precompile._errands(GPU)

    monkeypatch.setattr(precompile, "forecasts", type(precompile.forecasts)())
    monkeypatch.setattr(dispatch, "_probed", {GPU: None})
    monkeypatch.setattr(pool, "current", mock.Mock())
    monkeypatch.setattr(forecast, "_is_attention_frugal", lambda: False)
    pipe = pipelines.build("sd15", "cpu", torch.float16, tiny=True)
    (errand,) = errands()
    assert [plan.sketch.turn for plan in forecast.plans_for(pipe)] == list(Turn)
    assert precompile._errands(GPU) == []
    with (
        mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=AssertionError),
        mock.patch("torch.nn.Module.__call__", side_effect=AssertionError),
    ):
        errand()
    offers = [call.args for call in pool.current().offer.call_args_list]
    assert [urgency for *_, urgency in offers] == [3, 2, 1] and all(variants for _, variants, _ in offers)
    assert errands() == []
    assert forecast.plans_for(compilefast.restore(pipe)) == []


@pytest.mark.gpu
def test_on_a_gpu_the_forecast_fails_nowhere_and_changes_no_bit(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pool, "size", lambda: 2)
    monkeypatch.setattr(pool, "MOST_HELPERS", 2)
    monkeypatch.setattr(pool, "_pools", {})
    pipe = compilefast.compile(pipelines.build("sd15", "cuda", torch.float16, tiny=True), strict=True)
    with caplog.at_level("INFO", "compilefast"):
        first, second = (pipe(**pipelines.call_kwargs("sd15", "cuda", tiny=True)).images[0] for _ in range(2))
    assert first.tobytes() == second.tobytes()
    assert len(list(tmp_path.glob("compilefast-*/sketch-*"))) >= 3
    assert "ahead of time" not in caplog.text and "without helper" not in caplog.text
