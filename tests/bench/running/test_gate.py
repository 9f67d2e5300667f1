"""Variants through whole runs on tiny models, and the gate's verdict on each."""

from dataclasses import replace

import pytest

from compilefast.bench import load, results
from compilefast.bench.results import Errors
from compilefast.bench.running import gate
from compilefast.bench.worker import internals
from tests.bench import made_up

OWN = "tests.bench.own_variants:"


@pytest.fixture
def measured(bench, local_workers):
    def measure(variant, *flags, model="sd15", code=None):
        name = variant if variant in ("eager", "fused") else OWN + variant
        words = ["--device", "cpu", "--rounds", "2", "--caches", "shared", "-o", "run.json"]
        exit_code, _, _ = bench(*words, "--models", model, "--variants", name, *flags)
        (row,) = results.read("run.json").rows
        assert exit_code == (int(row.status != "ok") if code is None else code)
        return row

    return measure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "dtype", "outputs"),
    [
        ("controlnet", "bf16", {"text", "unet", "decode", "image"}),
        ("sdxl-refiner", "fp32", {"text", "unet", "refiner text", "refiner unet", "decode", "image"}),
    ],
)
def test_fused_passes_on_the_object_that_is_timed(measured, model, dtype, outputs):
    row = measured("fused", "--dtype", dtype, model=model)
    assert (row.status, row.notes, row.fallbacks) == ("ok", [], {})
    assert set(row.accuracy) == outputs
    assert row.denoiser_calls == row.eager_denoiser_calls == row.samples[0].unet_calls
    assert row.eager_psnr_db > 30, "the fp32 image began from other noise"
    assert row.rewrites["group_norm"] > 0
    assert [(each.seed, each.prompt[:9]) for each in row.samples] == [(1, "a red fox"), (2, "an old tr")]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_video_transformer_passes_with_its_prompt_embeddings_given(measured):
    row = measured("fused", "--dtype", "bf16", model="wan")
    assert (row.status, row.workload.label) == ("ok", "wan")
    assert "prompt embeddings given" in row.workload.describe()
    assert row.denoiser_calls == row.eager_denoiser_calls == 2 * row.samples[0].unet_calls
    assert 0 < row.accuracy["transformer"].eager_against_fp32 < 0.05
    assert row.samples[0].prompt.startswith("a red fox")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        ("black_images", "round 1 is blank"),
        ("darker_images", "the image error against fp32"),
        ("mirrors_pil_images", "its finished image is"),
        ("half_size_images", "has the shape (1, 32, 32, 3)"),
        ("keeps_its_timed_image", "round 2 repeats an earlier one"),
        ("reuses_every_second_output", "took 3 denoiser calls, and eager's 4"),
        ("halves_the_steps", "took 2 denoising steps, and eager's 4"),
        ("errs_late", "its finished image is"),
        ("weaker_guidance", "its finished image is"),
        ("wrong_kernel", "unet error against fp32"),
        ("overflows_in_round_two", "round 2 is not finite"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_wrong_image_fails(measured, variant, cause):
    row = measured(variant)
    assert row.status == "inaccurate" and cause in row.cause


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["darker_images", "mirrors_pil_images", "wrong_kernel"])
def test_a_wrong_image_fails_in_half_precision_too(measured, variant):
    row = measured(variant, "--dtype", "bf16", "--steps", "2")
    assert row.status == "inaccurate" and row.accuracy["unet"].eager_against_fp32 > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["black_images", "reuses_every_second_output", "halves_the_steps"])
def test_a_lossy_variant_has_its_distance_beside_its_speed(measured, bench, variant):
    row = measured(variant, "--lossy", OWN + variant)
    assert (row.status, row.lossy) == ("ok", True) and row.psnr_db < 48
    cell = f"| {load('run.json').it_per_s.item():.1f} ({row.psnr_db:.0f} dB) |"
    assert bench("report", "run.json", "--format", "markdown")[1].count(cell) == 2


@pytest.mark.slow
def test_a_row_has_what_explain_says_of_a_smaller_budget(measured, monkeypatch):
    monkeypatch.setattr("compilefast.runtime.program.budget_by_rule", lambda *_: 0)
    row = measured("fused")
    assert row.status == "ok" and any(note.startswith("unet: on a smaller budget") for note in row.notes)


def test_a_capped_variant_is_skipped_where_there_is_no_gpu(measured):
    row = measured("fused", "--memory-limit", "1.1", code=0)
    assert row.status == "skipped" and "caps a GPU's memory" in row.cause


@pytest.mark.slow
def test_an_honest_wrapper_passes(measured):
    row = measured("wraps_the_pipeline")
    assert (row.status, row.psnr_db) == ("ok", 100)


@pytest.mark.slow
def test_a_compile_during_timing_disturbs_the_row(measured):
    row = measured("compiles_at_every_prompt")
    assert (row.status, row.cause) == ("disturbed", "compiles (1) during round 2")


@pytest.mark.slow
def test_a_function_that_is_not_there_is_bad_input(measured):
    row = measured("absent", code=2)
    assert row.status == "cannot run" and "valid choices: black_images" in row.cause


@pytest.mark.exhaustive
def test_stock_traces_each_component_whole_and_once(measured):
    before = internals.dynamo_compiles()
    row = measured("stock_without_code_generation", "--steps", "2", model="sdxl")
    assert (row.status, row.notes, row.fallbacks) == ("ok", [], {})
    assert internals.dynamo_compiles() - before == len(["text_encoder", "text_encoder_2", "unet", "decoder"])


def test_one_call_may_have_twice_eagers_error():
    assert gate.why_inaccurate({"unet": Errors(1.99e-3, 1e-3, 0)}) is None
    assert "over twice" in gate.why_inaccurate({"unet": Errors(2.01e-3, 1e-3, 0)})
    assert "not finite" in gate.why_inaccurate({"unet": Errors(None, 1e-3, None)})


@pytest.mark.parametrize(("eager_db", "least_db"), [(100, 48), (55, 35), (40, 20)])
def test_the_images_limit_follows_eagers_own_distance_from_fp32(eager_db, least_db):
    row = made_up.row("mine", 100, eager_psnr_db=eager_db, psnr_db=least_db + 0.1)
    assert gate.why_failed(row) is None
    assert f"under the {least_db}.0 needed" in gate.why_failed(replace(row, psnr_db=least_db - 0.1))
    assert gate.why_failed(replace(row, psnr_db=least_db - 0.1, **made_up.FP8)) is None


@pytest.mark.parametrize(("eagers", "limit"), [(5e-3, 0.08), (0.05, 0.3)])
def test_fp8s_limit_in_bf16_follows_eagers_error(eagers, limit):
    def verdict(error):
        row = made_up.row("mine", 100, accuracy={"transformer": Errors(error, eagers, error)}, **made_up.FP8)
        return gate.why_failed(replace(row, workload=replace(row.workload, dtype="bf16")))

    assert verdict(limit - 0.01) is None
    assert f"over FP8's {limit}" in verdict(limit + 0.01)


def test_fp8_has_its_own_limit_on_the_denoisers_alone():
    def verdict(name, error):
        return gate.why_inaccurate({name: Errors(error, 2e-3, error)}, is_fp8=True)

    assert [verdict(name, 0.29) for name in ("unet", "refiner unet", "transformer")] == [None] * 3
    assert "over FP8's 0.3" in verdict("unet", 0.31)
    assert "not finite" in verdict("unet", None)
    assert all("over twice" in verdict(name, 5e-3) for name in ("text", "decode", "image"))
