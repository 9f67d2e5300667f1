"""Time one pipeline call and its stages, with no wait for the GPU inside the call."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from compilefast.bench.models.pipelines import images_of, pipelines_of
from compilefast.bench.results import Sample
from compilefast.bench.worker.patching import intercepted
from compilefast.bench.worker.setups import first_block_caches


class Call(NamedTuple):
    sample: Sample
    finite: bool  # which an 8-bit image no longer shows
    images: Any


class Stopwatch:
    """Adds up named spans: between CUDA events on a GPU, by the host's clock elsewhere."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self._latest_start: Any = None

    @contextmanager
    def span(self, stage: str) -> Iterator[None]:
        start = self._latest_start = self._now()
        yield
        self._spans[stage].append((start, self._now()))

    def lap(self, stage: str) -> None:
        """A span from the start of the latest one until now."""
        if self._latest_start is not None:
            self._spans[stage].append((self._latest_start, self._now()))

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


def time_call(model: Any, kwargs: dict[str, Any], device: str, watch: Stopwatch | None = None) -> Call:
    watch = watch or Stopwatch(device)
    results: dict[str, Any] = {}
    pipes = pipelines_of(model)
    caches = [cache for pipe in pipes for cache in first_block_caches(pipe)]
    steps, cached_steps = 0, list[int]()

    def timed(stage: str, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with watch.span(stage):
            results[stage] = method(*args, **options)
        return results[stage]

    def counted(step: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # Also where a scheduler adds denoiser calls, as PNDM does, each is followed by one of these.
        nonlocal steps
        steps += 1
        cached_steps.extend(steps for cache in caches for state in cache.values() if not state.should_compute)
        results["step"] = step(*args, **options)
        if steps == 1:
            watch.lap("first_step")
        return results["step"]

    with ExitStack() as stack:
        for pipe in pipes:
            stack.enter_context(intercepted(pipe, "encode_prompt", partial(timed, "text")))
            stack.enter_context(intercepted(pipe, "progress_bar", partial(_timed_loop, watch)))
            stack.enter_context(intercepted(pipe.scheduler, "step", counted))
        stack.enter_context(intercepted(getattr(pipes[-1], "vae", None), "decode", partial(timed, "vae")))
        synchronize(device)
        start = time.perf_counter()
        output = model(**kwargs)
        synchronize(device)
        wall_ms = 1000 * (time.perf_counter() - start)

    names = "text", "denoise", "vae", "first_step"
    stages: dict[str, Any] = {f"{stage}_ms": watch.total_ms(stage) for stage in names}
    if not (steps and stages["denoise_ms"]):
        raise RuntimeError("the call never ran the pipeline's denoising loop, so there is nothing to time")
    seed = kwargs["generator"].initial_seed()
    sample = Sample(wall_ms, unet_calls=steps, seed=seed, cached_steps=tuple(cached_steps), **stages)
    return Call(sample, bool(results.get("vae", results["step"])[0].isfinite().all()), images_of(output))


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
