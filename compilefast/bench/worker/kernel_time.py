"""Where the GPU's time goes in one image, and the most arithmetic that it can do in a second."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from compilefast.bench.kernel_kinds import Kernel, ms_by_kind
from compilefast.bench.worker import internals, timing

GEMM_SIDE = 8192
GEMM_TRIES = 8


class _MarkingStopwatch(timing.Stopwatch):
    """Puts a marker kernel at each end of a stage. Waiting for the GPU there would add idle time."""

    def __init__(self) -> None:
        super().__init__("cuda")
        self.marked: list[str] = []

    @contextmanager
    def span(self, stage: str) -> Iterator[None]:
        if stage == "text":
            yield
            return
        self.marked.append(stage)
        internals.launch_marker()
        with super().span(stage):
            yield
        internals.launch_marker()


def of_image(model: Any, kwargs: dict[str, Any]) -> tuple[dict[str, float], dict[str, float]]:
    """Milliseconds by kind of kernel: of a mean denoising step, and of the decode."""
    watch = _MarkingStopwatch()
    internals.launch_marker()  # loading a kernel stalls the GPU
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        sample = timing.time_call(model, kwargs, "cuda", watch).sample
    stages = by_stage(internals.gpu_activity(profiler), watch.marked)
    return {kind: ms / sample.unet_calls for kind, ms in stages["denoise"].items()}, stages.get("vae", {})


def by_stage(activity: list[Kernel], marked: list[str]) -> dict[str, dict[str, float]]:
    """`marked` names the stage between each pair of markers. With a refiner, "denoise" comes twice."""
    markers = [kernel for kernel in activity if internals.MARKER_KERNEL in kernel[2]]
    if len(markers) != 2 * len(marked):
        raise RuntimeError(f"the profiler saw {len(markers)} of {2 * len(marked)} marker kernels")
    totals: dict[str, Counter[str]] = {stage: Counter() for stage in marked}
    for stage, opening, closing in zip(marked, markers[::2], markers[1::2], strict=True):
        totals[stage].update(ms_by_kind(activity, opening[1], closing[0]))
    return {stage: dict(total) for stage, total in totals.items()}


def gemm_tflop_per_s(dtype: torch.dtype) -> float:
    """The best of a few large products of random numbers."""
    left, right = torch.randn(2, GEMM_SIDE, GEMM_SIDE, device="cuda", dtype=torch.float16).to(dtype)
    product = partial(torch.mm, left, right.T)
    if dtype == torch.float8_e4m3fn:
        product = partial(internals.fp8_product, left, right.T, torch.ones((), device="cuda"))
    watch = timing.Stopwatch("cuda")
    for attempt in range(GEMM_TRIES):
        with watch.span(str(attempt)):
            product()
    torch.cuda.synchronize()
    return 2 * GEMM_SIDE**3 / min(watch.total_ms(str(attempt)) for attempt in range(GEMM_TRIES)) / 1e9
