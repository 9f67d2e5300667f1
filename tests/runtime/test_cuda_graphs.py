import gc

import pytest
import torch

import compilefast
from compilefast.runtime import execution
from tests.pipelines.twins import TOLERANCE, Twins, distance, image, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_tf32")]


def test_replays_never_wait_for_the_gpu():
    pair = Twins("controlnet", "cuda")
    sample, context, control = (
        torch.randn(s, device="cuda") for s in ((2, 4, 8, 8), (2, 77, 32), (2, 3, 64, 64))
    )

    @torch.no_grad()
    def step(pipe, timestep):
        down, mid = pipe.controlnet(sample, timestep, context, control, timestep / 10, return_dict=False)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
        return pipe.unet(sample, timestep, context, **residuals).sample

    step(pair.fast, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = step(pair.fast, 7)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert distance(output, step(pair.eager, 7)) < TOLERANCE
    assert (pair.stats.captures, pair.stats.fallbacks) == (2, {})


def test_a_failed_capture_runs_without_a_graph(monkeypatch):
    real = execution.capture

    def failing(function, *args):
        def run_out_of_memory():
            function()
            raise torch.OutOfMemoryError("CUDA out of memory")

        return real(run_out_of_memory, *args)

    pair = Twins("sd15", "cuda")
    with monkeypatch.context() as patch:
        patch.setattr(execution, "capture", failing)
        pair.check(falls_back="without a CUDA graph")
    assert torch.randn(2, device="cuda").isfinite().all()
    for _ in range(3):  # it is tried again, at ever longer intervals
        image(pair.fast)
    pair.check()
    assert pair.stats.captures == 3  # the text encoder, the UNet and a decode this small


def test_without_kernels_the_references_run_and_say_why(monkeypatch):
    for module in ("ops.dispatch", "runtime.program"):
        monkeypatch.setattr(f"compilefast.{module}.why_no_kernels", lambda device: "the GPU is too old")
    pair = Twins("sd15", "cuda")
    pair.check(falls_back="too old")
    assert pair.stats.captures == 3  # the text encoder, the UNet and a decode this small


def test_another_stream():
    pair = Twins("sd15", "cuda")
    pair.check()
    with torch.cuda.stream(torch.cuda.Stream()):
        pair.check(prompt="on the side")
    pair.check()


def test_memory_levels_off_and_is_given_back():
    def allocated():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # PyTorch's own, one for each stream that it has seen
        return torch.cuda.memory_allocated()

    pipe = tiny("sd15", "cuda")
    image(pipe)
    plain = allocated()
    compilefast.compile(pipe, max_graphs=3)
    reserved = []
    for _ in range(3):
        for width in range(32, 80, 8):
            image(pipe, width=width)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[2] <= 1.05 * reserved[1]
    compilefast.restore(pipe)
    assert allocated() <= plain
