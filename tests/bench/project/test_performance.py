"""GPU time by kind of kernel, the speed targets, and the page that shows both."""

from dataclasses import replace

import pytest
import torch

from compilefast.bench import models, traffic
from compilefast.bench.kernel_kinds import kind_of, ms_by_kind
from compilefast.bench.project import publish, targets
from compilefast.bench.reading import overview, tables
from compilefast.bench.results import Breakdown, Errors, Serving, Timed, Workload
from compilefast.bench.running import suite
from compilefast.bench.running.plan import cases_of
from compilefast.bench.worker import kernel_time
from tests.bench.made_up import FP8, SD15, SDXL, row, run, saved

OVER_STOCK = "fused over stock, wall clock"
MS = 10**6
MARKER = "at::cuda::(anonymous namespace)::spin_kernel(long)"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sm90_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc", "convolution"),
        ("void cask_plugin__5x_cudnn::xmma__5x_cudnn::init_device_workspace_kernel", "convolution"),
        ("_interleave_kernel", "convolution"),
        ("nvjet_sm90_hsh_128x160_64x5_2x1_v_badd_TNT", "GEMM"),
        ("matmul_kernel", "GEMM"),
        ("_linear_geglu_kernel", "GEGLU GEMM"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7", "self-attention"),
        ("fmha_cutlassF_f16_aligned_32x128_gmem_sm80", "self-attention"),
        ("_cross_attention_kernel", "cross-attention"),
        ("group_norm_kernel", "GroupNorm"),
        ("_layer_norm_kernel", "LayerNorm"),
        ("_residual_layer_norm_kernel", "AdaLN and gates"),
        ("norm_rope_kernel", "Q/K norm and RoPE"),
        ("_geglu_swiglu_kernel", "activation"),
        ("_patches_kernel", "convolution"),
        ("_bias_residual_kernel", "other"),
        ("void at::native::vectorized_elementwise_kernel<8, at::native::convert>", "other"),
    ],
)
def test_kernels_are_known_by_their_names(name, kind):
    assert kind_of(name) == kind


def test_overlapping_kernels_count_no_moment_twice():
    kernels = [(1, 5, "conv"), (3, 6, "group_norm"), (2, 4, "gemm"), (8, 12, "conv"), (12, 13, "gemm")]
    found = ms_by_kind([(start * MS, end * MS, name) for start, end, name in kernels], 0, 10 * MS)
    assert {kind: ms for kind, ms in found.items() if ms} == {"convolution": 6, "GroupNorm": 1, "idle": 3}


def test_the_product_in_winograds_form_counts_as_convolution():
    names = ["_winograd_conv_input_kernel", "Memset", "nvjet", "_winograd_conv_output_kernel", "nvjet"]
    found = ms_by_kind([(index * MS, (index + 1) * MS, name) for index, name in enumerate(names)], 0, 5 * MS)
    assert (found["convolution"], found["GEMM"], found["other"]) == (3, 1, 1)


def test_markers_divide_an_image_into_its_stages():
    names = ["gemm", MARKER, "conv", MARKER, "gemm", MARKER, "conv", MARKER, MARKER, "fmha", MARKER]
    activity = [(index * MS, (index + 1) * MS, name) for index, name in enumerate(names)]
    stages = kernel_time.by_stage(activity, ["denoise", "denoise", "vae"])
    assert sum(stages["denoise"].values()) == stages["denoise"]["convolution"] == 2
    assert sum(stages["vae"].values()) == stages["vae"]["self-attention"] == 1
    with pytest.raises(RuntimeError, match="5 of 6"):
        kernel_time.by_stage(activity[:-1], ["denoise", "denoise", "vae"])


@pytest.mark.gpu
def test_a_real_image_is_profiled():
    pipe = models.build("sd15", "cuda", torch.float16, tiny=True)
    step, decode = kernel_time.of_image(pipe, models.call_kwargs("sd15", "cuda", tiny=True))
    assert min(step["convolution"], step["GEMM"], decode["convolution"]) > 0
    assert 1 < kernel_time.gemm_tflop_per_s(torch.float16) < 10_000


def test_each_target_holds_for_its_own_workload():
    published, slow_decode = replace(SD15, scheduler="published"), replace(SDXL, weights="trained")
    rows = [row("torch-compile", 560, workload) for workload in (SD15, published, slow_decode)]
    rows += [
        row("fused", 400, workload) for workload in (SD15, published, slow_decode, replace(SD15, steps=8))
    ]
    (table,) = targets.speed_tables(run(*rows, row("fused-fp8", 350, slow_decode)))
    assert [(line[0], *line[2:]) for line in table.rows] == [
        ("sd15", "at least 1.50x", "1.40x (missed)"),
        ("sdxl", "at least 1.38x", "1.40x"),
        ("sd15 published", "at least 1.45x", "1.40x (missed)"),
        ("sdxl", "at least 1.85x", "1.60x (missed)"),
        ("sdxl", "at most 20.0 ms", "40.0 ms (missed)"),
        ("sd15", "at most 6.0 s", "2.0 s"),
        ("sdxl", "at most 6.0 s", "2.0 s"),
    ]


def test_targets_reach_across_set_ups_rehearsals_and_changes():
    def reached(*rows):
        return {line[1]: line[3] for table in targets.speed_tables(run(*rows)) for line in table.rows}

    offloaded = replace(SDXL, setup="model-offload")
    found = reached(row("fused", 100, SDXL), row("fused-cached", 50, SDXL), row("fused", 125, offloaded))
    assert found["fused over fused with no set-up, it/s after the first step"] == "0.800x (missed)"
    assert found["fused-cached over fused, wall clock"] == "2.00x"
    assert reached(row("fused", 100), row("torch-compile", 1, status="crashed"))[OVER_STOCK] == "not measured"
    assert OVER_STOCK not in reached(row("fused", 100))

    flux = Workload("flux", 1024, 1024, 8, dtype="bf16", scheduler="published")
    rows = (
        row("fused", 100, flux),
        row("torch-compile", 120, flux),
        row("sequence=4", 30, flux, status="rehearsed"),
    )
    assert reached(*rows)[OVER_STOCK] == "1.20x"
    assert reached(*rows)["one rank's share of a step, sequence=4"] == "0.30"
    assert not reached(*(replace(each, workload=replace(flux, steps=7)) for each in rows))

    union = Workload("sdxl-union", 1024, 1024, 4, kind="serving")
    extra_ms = iter([50, 0, 70, 0, 600, 0, 9000, 0, 300, 0, 20, 0, 30, 0, 500, 0])
    changes = [Timed(each, 1000 + next(extra_ms), recordings=1) for each in traffic.changes(union)]
    assert list(reached(row("fused", 100, union, serving=Serving(changes=changes))).values()) == [
        "+0.03 s",
        "+0.07 s",
        "4 (missed)",
        "+0.50 s (missed)",  # not the first LoRA's 9 s
        "+0.60 s",
    ]


def test_every_target_has_a_suite_that_measures_it():
    planned = [case.row for name in suite.shipped() for case in cases_of(suite.settings_of(name, {}), "cuda")]
    for each in planned:
        changes = traffic.stream(each.workload) + traffic.changes(each.workload)
        vars(each).update(vars(row(each.variant, 100, each.workload)), is_rehearsal=each.is_rehearsal)
        each.status = "rehearsed" if each.is_rehearsal else "ok"
        each.serving = Serving(changes=[Timed(request, 1.0, recordings=0) for request in changes])
    (table,) = targets.speed_tables(run(*planned))
    measured = {(line[0].split(", ")[0], line[1]) for line in table.rows}
    wanted = {
        (workload.label, target.name) for workload, target in targets.SPEED if workload.kind == "steady"
    }
    assert wanted - measured == set()
    assert {target.name for _, target in targets.SPEED} == {name for _, name in measured}


def test_tables_say_that_fp8_changes_the_image():
    rows = {"fused-fp8": row("fused-fp8", 100, accuracy={"unet": Errors(0.125, 2e-3, 0.125)}, **FP8)}
    for table in (overview.headline_table(run(*rows.values())), tables.accuracy_table(SD15, rows)):
        assert "fused-fp8 changes the image: a denoiser call is off by up to 12.5%" in table.notes[0]


def test_the_page_shows_the_floor_and_counts_missing_rows(tmp_path):
    def profiled(variant, workload, rate, **fields):
        parts = Breakdown({"convolution": 3.0, "idle": 1.5}, {"GroupNorm": 26.0}, rate)
        return row(variant, 250, workload, breakdown=parts, denoise_flops=8 * 10**13, **fields)

    rows = [
        profiled("fused", SD15, 700),
        profiled("fused-fp8", SD15, 1600, **FP8),
        profiled("fused", SDXL, 800),
    ]
    saved(tmp_path / "results" / "h100.json", *rows, row("fused-fp8", 250, SDXL, **FP8))
    page = tmp_path / "docs" / "performance.md"
    page.parent.mkdir()
    page.write_text("\n".join([*publish.markers("targets"), "prose", *publish.markers("breakdown")]))
    (tmp_path / "README.md").write_text("\n".join(publish.markers("headline")))
    text = publish.pages(tmp_path)[page]
    assert "| sd15 | fused | 3.00 | 1.50 | 4.50 | 4.00 | 2.00 | 2.00x |" in text
    assert "| 4.00 | 1.00 | 4.00x |" in text and "| 26.00 | 25.00 |" in text
    assert "No breakdown for 1 of 4 rows: sdxl, fused-fp8." in text
    assert "\nprose\n" in text and "batch 4" not in text

    batched = replace(SD15, batch=4)
    saved(
        tmp_path / "results" / "h100-targets.json",
        row("torch-compile", 500, batched),
        row("fused", 400, batched),
    )
    line = "| sd15 batch 4 | fused over stock, wall clock | at least 1.20x | 1.25x |"
    assert [line in text for text in publish.pages(tmp_path).values()] == [False, True, False]
