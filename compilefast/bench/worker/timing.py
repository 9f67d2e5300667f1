"""Time one pipeline call and its stages, with no wait for the GPU inside the call."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from compilefast.bench.models import pipelines_of
from compilefast.bench.results import Sample
from compilefast.bench.worker.patching import intercepted


class Stopwatch:
    """Adds up named spans: between CUDA events on a GPU, by the host's clock elsewhere."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    @contextmanager
    def span(self, stage: str) -> Iterator[None]:
        start = self._now()
        yield
        self._spans[stage].append((start, self._now()))

    def total_ms(self, stage: str) -> float:
        """Valid once the device has been synchronised."""
        if self._on_gpu:
            return sum((start.elapsed_time(end) for start, end in self._spans[stage]), 0.0)
        return 1000.0 * sum(end - start for start, end in self._spans[stage])

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def time_call(
    model: Any, kwargs: dict[str, Any], device: str, watch: Stopwatch | None = None
) -> tuple[Sample, bool]:
    """The call's times, and whether its result was finite, which an 8-bit image no longer shows."""
    watch = watch or Stopwatch(device)
    results: dict[str, Any] = {}
    unet_calls = 0

    def timed(stage: str, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with watch.span(stage):
            results[stage] = method(*args, **options)
        return results[stage]

    def counted(step: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # Each UNet call is followed by one scheduler step, also where a scheduler adds calls.
        nonlocal unet_calls
        unet_calls += 1
        results["step"] = step(*args, **options)
        return results["step"]

    with ExitStack() as stack:
        pipes = pipelines_of(model)
        for pipe in pipes:
            stack.enter_context(intercepted(pipe, "encode_prompt", partial(timed, "text")))
            stack.enter_context(intercepted(pipe, "progress_bar", partial(_timed_loop, watch)))
            stack.enter_context(intercepted(pipe.scheduler, "step", counted))
        stack.enter_context(intercepted(getattr(pipes[-1], "vae", None), "decode", partial(timed, "vae")))
        synchronize(device)
        start = time.perf_counter()
        model(**kwargs)
        synchronize(device)
        wall_ms = 1000 * (time.perf_counter() - start)

    if not unet_calls:
        raise RuntimeError("the pipeline never called its scheduler's step, so its steps cannot be counted")
    stages = {f"{stage}_ms": watch.total_ms(stage) for stage in ("text", "denoise", "vae")}
    seed, prompt = kwargs["generator"].initial_seed(), kwargs.get("prompt", "")
    sample = Sample(wall_ms=wall_ms, unet_calls=unet_calls, seed=seed, prompt=prompt, **stages)
    return sample, bool(results.get("vae", results["step"])[0].isfinite().all())


def _timed_loop(
    watch: Stopwatch, progress_bar: Callable[..., Any], iterable: Any = None, total: Any = None
) -> Any:
    """Every pipeline's denoising loop either iterates over its progress bar, or runs inside it."""

    def over(steps: Iterable[Any]) -> Iterator[Any]:
        with watch.span("denoise"):
            yield from progress_bar(steps)

    @contextmanager
    def inside() -> Iterator[Any]:
        with progress_bar(total=total) as bar, watch.span("denoise"):
            yield bar

    return inside() if iterable is None else over(iterable)
