"""Set-ups through whole runs on tiny models."""

import itertools

import numpy as np
import pytest
import torch

from compilefast.bench import models, results
from compilefast.bench.models.pipelines import images_of
from compilefast.bench.running.settings import workload_of
from compilefast.bench.variants import SETUPS, VARIANTS
from compilefast.bench.worker import recipes, setups
from compilefast.bench.worker.session import Session

pytestmark = pytest.mark.slow
OWN = "tests.bench.own_variants:"


@pytest.fixture
def rows_of(bench, local_workers):
    def measure(model, setup, *variants, steps=2, device="cpu"):
        words = [
            "--device",
            device,
            "--tiny",
            "--size",
            64,
            "--no-breakdown",
            "--rounds",
            2,
            "--caches",
            "shared",
            "--steps",
            steps,
            "-o",
            "run.json",
        ]
        bench(*words, "--models", model, "--setup", setup, "--dtype", "bf16", "--variants", *variants)
        return results.read("run.json").rows

    return measure


def built(model, setup):
    session = Session(workload_of({"model": model, "setup": setup}, "cpu"), VARIANTS["eager"], "cpu", ["a"])
    session.build()
    return session.model


def image(pipe, model):
    return np.stack(images_of(pipe(**models.call_kwargs(model, tiny=True, steps=2), output_type="np")))


def cases():
    quick = {("flux", "model-offload"), ("flux", "fp8-casting")}
    unfit = {("sd15", "first-block-cache"), ("flux", "processor")}
    for model, setup in itertools.product(("sd15", "flux"), SETUPS):
        if (model, setup) not in unfit:
            yield pytest.param(model, setup, "cuda", marks=pytest.mark.gpu)
            if setup != "sequential-offload":
                yield pytest.param(
                    model, setup, "cpu", marks=[] if (model, setup) in quick else pytest.mark.exhaustive
                )
    yield pytest.param("flux", f"{OWN}set_up_offload_by_layer", "cpu", marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("model", "setup", "where"), list(cases()))
def test_fused_passes_against_references_that_have_the_set_up_too(rows_of, model, setup, where):
    (row,) = rows_of(model, setup, "fused", device=where)
    assert (row.status, row.cause) == ("ok", "")
    assert row.workload.label.endswith(setup) and row.workload.describe().endswith(setup)
    # Against weights that were never rounded to FP8, eager would be off by 5% or more.
    assert 0 < row.accuracy["unet" if model == "sd15" else "transformer"].eager_against_fp32 < 0.025


@pytest.mark.exhaustive
def test_a_users_own_set_up_reaches_eager_and_the_reference(rows_of):
    (row,) = rows_of("flux", f"{OWN}set_up_darker", "eager")
    assert row.status == "ok" and row.accuracy["image"].eager_against_fp32 < 0.025
    assert (
        image(built("flux", f"{OWN}set_up_darker"), "flux").mean() < image(built("flux", None), "flux").mean()
    )


def test_a_variant_has_to_skip_the_blocks_that_eager_skips(rows_of, monkeypatch):
    monkeypatch.setattr(setups, "CACHE_THRESHOLD", 0.4)
    variants = "eager", f"{OWN}caches_more", f"{OWN}caches_more_in_the_second_round"
    eager, greedy, late = rows_of("flux", "first-block-cache", *variants, steps=4)
    cached = eager.samples[0].cached_steps
    assert eager.status == "ok" and 0 < len(cached) < 3 and eager.denoise_flops is None
    assert f"skipped blocks at the steps [2, 3, 4], and eager's at {list(cached)}" in greedy.cause
    assert late.samples[0].cached_steps == cached
    assert all("in round 2 the variants skipped different" in row.notes[-1] for row in (eager, late))


@pytest.mark.parametrize(("model", "setup"), [("sd15", "first-block-cache"), ("flux", "processor")])
def test_a_set_up_that_does_not_fit_the_model_says_so(rows_of, model, setup):
    (row,) = rows_of(model, setup, "eager")
    assert row.status == "cannot run" and " has no c" in row.cause


@pytest.mark.parametrize("model", ["sd15", "pixart"])
def test_the_processor_is_on_every_cross_attention_and_changes_no_image(model):
    pipe = built(model, "processor")
    for name, processor in (pipe.unet if model == "sd15" else pipe.transformer).attn_processors.items():
        assert isinstance(processor, setups.CrossAttention) == ("attn2" in name)
    np.testing.assert_allclose(image(pipe, model), image(built(model, None), model), atol=1e-5)


@pytest.mark.parametrize("model", ["sd15", "flux"])
def test_the_hook_is_on_one_block(model):
    pipe = built(model, "hook")
    layers = (pipe.unet if model == "sd15" else pipe.transformer).modules()
    assert ["Block" in type(layer).__name__ for layer in layers if layer._forward_hooks] == [True]


@pytest.mark.parametrize("setup", ["model-offload", "group-offload"])
def test_stock_compiles_an_offloaded_model_for_good_and_without_graphs(setup, monkeypatch):
    def compile(function, mode, dynamic):
        return lambda *args, **kwargs: modes.append(mode) or function(*args, **kwargs)

    pipe, modes = built("sd15", setup), []
    monkeypatch.setattr(torch, "compile", compile)
    recipes.with_torch_compile(pipe, "reduce-overhead")
    for _ in range(2):
        image(pipe, "sd15")
    assert modes == ["default"] * 10  # two prompts, two steps and the decoder, for each image
