"""What a worker measures, without the processes around it."""

import gc
import time

import pytest
import torch

from compilefast.bench import models, results
from compilefast.bench.errors import BadInput
from compilefast.bench.running import accuracy
from compilefast.bench.running.jobs import Job
from compilefast.bench.running.ledger import Ledger
from compilefast.bench.settings import workload_of
from compilefast.bench.variants import VARIANTS, Variant, why_unavailable
from compilefast.bench.worker import internals, recipes
from compilefast.bench.worker.probe import Probe
from compilefast.bench.worker.session import Session
from compilefast.bench.worker.timing import time_call
from tests.bench import made_up


@pytest.fixture
def measured(tmp_path, monkeypatch):
    """Take one variant through a worker's commands, and give its row."""
    # A worker owns its process, and changes these for good.
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", torch.cuda.CUDAGraph.capture_begin)
    monkeypatch.setattr(torch.nn.functional, "group_norm", torch.nn.functional.group_norm)
    monkeypatch.setitem(internals.counters, "graph_break", type(internals.counters["graph_break"])())

    def measure(name, model="sd15", **keys):
        variant = VARIANTS.get(name) or Variant(name, f"tests.bench.own_variants:{name}")
        workload = workload_of({"model": model, **keys}, "cpu")
        row = results.Row(workload, name)
        ledger = Ledger(made_up.run(row), tmp_path / "run.json")
        ledger.run.rounds = 2
        for role, commands in (("reference", ["build", "reference"]), ("timed", ["build", "start", "check"])):
            job = Job(role, workload, variant, [row])
            session = Session(workload, variant, "cpu", ["first", "second", "and third"])
            for command in commands:
                ledger.record(job, command, getattr(session, command)())
        ledger.judge(job)
        while row.status == results.PENDING:
            ledger.add_sample(row, session.measure(len(row.samples)))
        return row

    return measure


@pytest.mark.parametrize(
    ("model", "outputs"),
    [
        ("controlnet", {"text", "unet", "decode"}),
        ("sdxl-refiner", {"text", "unet", "refiner text", "refiner unet", "decode"}),
    ],
)
def test_fused_passes_the_gate_on_the_object_that_is_timed(measured, model, outputs):
    row = measured("fused", model)
    assert (row.status, row.notes, row.fallbacks) == ("ok", [], {})
    assert set(row.accuracy) == outputs
    assert row.rewrites["group_norm"] > 0
    assert [(sample.seed, sample.prompt) for sample in row.samples] == [(1, "second"), (2, "and third")]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_wrong_kernel_fails_the_gate(measured, dtype):
    row = measured("wrong_kernel", dtype=dtype, steps=2)
    assert row.status == "inaccurate"
    assert "unet error against fp32" in row.cause
    assert (row.accuracy["unet"].eager_against_fp32 > 1e-3) == (dtype == "bf16")


def test_the_gate_is_at_twice_eagers_error():
    assert accuracy.why_inaccurate({"unet": results.Errors(1.99e-3, 1e-3, 0)}) is None
    assert "over twice" in accuracy.why_inaccurate({"unet": results.Errors(2.01e-3, 1e-3, 0)})
    assert "not finite" in accuracy.why_inaccurate({"unet": results.Errors(None, 1e-3, None)})


def test_fp8_has_its_own_limit_on_the_unets_alone():
    def verdict(name, error):
        return accuracy.why_inaccurate({name: results.Errors(error, 2e-3, error)}, is_fp8=True)

    assert verdict("unet", 0.29) is None and verdict("refiner unet", 0.29) is None
    assert "over FP8's 0.3" in verdict("unet", 0.31)
    assert "not finite" in verdict("unet", None)
    assert "over twice" in verdict("text", 5e-3) and "over twice" in verdict("decode", 5e-3)


def test_fp8_is_skipped_where_it_cannot_run():
    assert "8.9 or newer" in why_unavailable(VARIANTS["fused-fp8"], "cpu")
    with pytest.raises(BadInput, match=r"8\.9 or newer"):  # which a worker reports as skipped
        recipes.with_compilefast(models.build("sd15", tiny=True), **VARIANTS["fused-fp8"].options)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_an_image_that_is_not_finite_fails_the_row(measured):
    row = measured("overflows_after_warm_up")
    assert (row.status, row.cause) == ("inaccurate", "the image of round 1 is not finite")


def test_a_compile_during_timing_spoils_the_row(measured):
    row = measured("compiles_at_every_prompt")
    assert (row.status, row.cause) == ("spoiled", "compiles (1) during round 1")


def test_stock_traces_each_component_whole_and_once(measured):
    before = internals.dynamo_compiles()
    row = measured("stock_without_code_generation", "sdxl")
    assert (row.status, row.notes, row.fallbacks) == ("ok", [], {})
    assert internals.dynamo_compiles() - before == len(["text_encoder", "text_encoder_2", "unet", "decoder"])


def test_the_trained_models_images_are_saved_beside_eagers(measured, tmp_path, cifar10_checkpoint):
    row = measured("eager", "cifar10", steps=1, checkpoint=cifar10_checkpoint)
    assert (row.status, row.psnr_db, row.samples[0].unet_calls) == ("ok", accuracy.MAX_PSNR_DB, 1)
    assert (tmp_path / "run-1-cifar10-eager.png").exists()


@pytest.mark.parametrize(
    ("model", "scheduler", "calls"),
    [("sd15", "euler", 10), ("sd15", "pndm", 11), ("sdxl-refiner", "euler", 13)],
)
def test_the_unet_calls_really_made_are_counted(model, scheduler, calls):
    built, seen = models.build(model, tiny=True, scheduler=scheduler), []
    for pipe in models.pipelines_of(built):
        pipe.unet.register_forward_hook(lambda *_: seen.append(None))
    sample, finite = time_call(built, models.call_kwargs(model, tiny=True, steps=10), "cpu")
    assert sample.unet_calls == len(seen) == calls
    assert finite


def test_time_is_put_down_to_the_stage_that_took_it(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    pipe = models.build("sd15", tiny=True)
    for module, seconds in ((pipe.text_encoder, 1), (pipe.unet, 10), (pipe.vae.decoder, 100)):
        module.register_forward_hook(lambda *_, seconds=seconds: clock.__setitem__(0, clock[0] + seconds))
    sample, _ = time_call(pipe, models.call_kwargs("sd15", tiny=True, steps=3), "cpu")
    assert (sample.text_ms, sample.denoise_ms, sample.vae_ms, sample.wall_ms) == (2e3, 30e3, 100e3, 132e3)


def test_the_probes_samples_are_shared_and_doubled_as_the_pipelines_are():
    pipe, samples = models.build("controlnet", tiny=True), []
    for module in (pipe.controlnet, pipe.unet):
        module.register_forward_pre_hook(lambda _, args: samples.append(args[0]))
    Probe(torch.float32).run(pipe, models.call_kwargs("controlnet", tiny=True))
    assert samples[0] is samples[1] and samples[2] is samples[3]
    assert [torch.equal(*sample.chunk(2)) for sample in samples[::2]] == [False, True]


def test_flops_cover_every_step_and_attention():
    def flops(**options):
        probe = Probe(torch.float32, count_flops=True)
        probe.run(models.build("sd15", tiny=True), models.call_kwargs("sd15", tiny=True, **options))
        return probe.flops

    assert flops(steps=6) == 6 * flops(steps=1) > 0
    # Only self-attention grows faster than the number of pixels.
    assert flops(steps=1, height=192) - flops(steps=1, height=128) > flops(steps=1, height=128) - flops(
        steps=1
    )
