"""What a worker measures, without the processes around it."""

import time

import pytest
import torch

from compilefast.bench import models
from compilefast.bench.errors import Unavailable
from compilefast.bench.variants import VARIANTS, why_unavailable
from compilefast.bench.worker import recipes
from compilefast.bench.worker.probe import Probe
from compilefast.bench.worker.timing import time_call


def test_fp8_is_skipped_where_it_cannot_run():
    assert "8.9 or newer" in why_unavailable(VARIANTS["fused-fp8"], "cpu")
    with pytest.raises(Unavailable, match=r"8\.9 or newer"):  # which a worker reports as skipped
        recipes.with_compilefast(models.build("sd15", tiny=True), **VARIANTS["fused-fp8"].options)


@pytest.mark.parametrize(
    ("model", "scheduler", "calls"),
    [("sd15", "euler", 10), ("sd15", "pndm", 11), ("sdxl-refiner", "euler", 13)],
)
def test_the_unet_calls_really_made_are_counted(model, scheduler, calls):
    built, seen = models.build(model, tiny=True, scheduler=scheduler), []
    for pipe in models.pipelines_of(built):
        pipe.unet.register_forward_hook(lambda *_: seen.append(None))
    sample, finite, _ = time_call(built, models.call_kwargs(model, tiny=True, steps=10), "cpu")
    assert sample.unet_calls == len(seen) == calls
    assert finite


def test_time_is_put_down_to_the_stage_that_took_it(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    pipe = models.build("sd15", tiny=True)
    for module, seconds in ((pipe.text_encoder, 1), (pipe.unet, 10), (pipe.vae.decoder, 100)):
        module.register_forward_hook(lambda *_, seconds=seconds: clock.__setitem__(0, clock[0] + seconds))
    sample, *_ = time_call(pipe, models.call_kwargs("sd15", tiny=True, steps=3), "cpu")
    assert (sample.text_ms, sample.denoise_ms, sample.vae_ms, sample.wall_ms) == (2e3, 30e3, 100e3, 132e3)


def test_the_step_in_which_a_model_is_fetched_is_told_from_the_later_ones(monkeypatch):
    clock, seconds = [0.0], iter([50, 10, 12])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    pipe = models.build("sd15", tiny=True)
    pipe.unet.register_forward_hook(lambda *_: clock.__setitem__(0, clock[0] + next(seconds)))
    sample, *_ = time_call(pipe, models.call_kwargs("sd15", tiny=True, steps=3), "cpu")
    assert (sample.first_step_ms, sample.later_step_ms, sample.step_ms) == (50e3, 11e3, 24e3)


def test_the_probes_samples_are_shared_and_doubled_as_the_pipelines_are():
    pipe, samples = models.build("controlnet", tiny=True), []
    for module in (pipe.controlnet, pipe.unet):
        module.register_forward_pre_hook(lambda _, args: samples.append(args[0]))
    Probe(torch.float32).run(pipe, models.call_kwargs("controlnet", tiny=True))
    assert samples[0] is samples[1] and samples[2] is samples[3]
    assert [torch.equal(*sample.chunk(2)) for sample in samples[::2]] == [False, True]


@pytest.mark.slow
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
