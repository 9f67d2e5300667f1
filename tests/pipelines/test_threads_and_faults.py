import contextlib
import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import compilefast
from compilefast.errors import FallbackError
from tests.pipelines.twins import TOLERANCE, Twins, distance, image


def test_first_call_from_a_worker_thread(twins):
    pair = twins("sd15")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pair.check).result()
    pair.check()


def test_inference_mode_and_no_grad_take_turns(twins):
    pair = twins("sd15")
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        pair.check(run=mode()(image))
    assert pair.stats.compiles == 3 or not pair.is_fused


@pytest.mark.slow
def test_four_threads_on_one_unet(twins):
    pair = twins("sd15")
    pair.check()

    def serve(base, worker):
        own = {"scheduler": type(base.scheduler).from_config(base.scheduler.config)}
        own["tokenizer"] = copy.deepcopy(base.tokenizer)  # its padding is state, which threads would race on
        pipe = type(base)(**base.components | own, requires_safety_checker=False)
        widths = (64, 48 if worker == 0 else 64, 64)
        return [image(pipe, prompt=f"worker {worker}", width=width) for width in widths]

    expected = [serve(pair.eager, worker) for worker in range(4)]
    with ThreadPoolExecutor(4) as pool:
        served = list(pool.map(serve, [pair.fast] * 4, range(4)))
    for images, references in zip(served, expected, strict=True):
        assert max(map(distance, images, references)) < TOLERANCE
    assert not pair.stats.fallbacks


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")


@pytest.mark.parametrize("place", ["engines.first_call.record", "runtime.execution.Execution.run"])
def test_a_passing_failure_is_logged_once_and_forgotten(device, monkeypatch, caplog, place):
    pair = Twins("sd15", device)
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "compilefast"):
        patch.setattr(f"compilefast.{place}", out_of_memory)
        pair.check(falls_back="CUDA out of memory")
    assert sum("unet falls back" in message for message in caplog.messages) == 1
    pair.check()


def test_a_lasting_failure_is_not_tried_again(device, monkeypatch):
    attempts = []

    def broken(*args):
        attempts.append(1)
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr("compilefast.runtime.execution.Execution.run", broken)
    Twins("sd15", device).check(falls_back="no kernel image")
    assert len(attempts) == 3  # the text encoder, the UNet and the decoder


def test_strict_raises_and_leaves_the_pipeline_usable(device):
    pair = Twins("sd15", device, strict=True)
    with contextlib.ExitStack() as stack, pytest.raises(FallbackError, match=r"unet.*custom"):
        for layer in pair.fast.unet.modules():
            stack.enter_context(layer.register_forward_hook(lambda *_: None))
        image(pair.fast)
    pair.check()


def test_bad_arguments_raise_eagers_error_and_count_as_no_fallback(twins):
    pair = twins("sd15")
    with torch.no_grad(), pytest.raises(RuntimeError, match="channels"):
        pair.fast.vae.decoder(torch.ones(1, 5, 8, 8, device=pair.device))
    assert not pair.stats.fallbacks
    pair.check()


def test_warmup_leaves_nothing_to_compile(device):
    pair = Twins("controlnet", device)
    compilefast.warmup(pair.fast, sizes=[(40, 48), (64, 64)])
    before = pair.stats
    pair.check(height=40, width=48)
    pair.check()
    assert (pair.stats.compiles, pair.stats.captures) == (before.compiles, before.captures)
