"""The commands that a worker answers. Each returns plain data for the runner to record."""

import gc
import importlib
import inspect
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import compilefast
from compilefast.bench import models
from compilefast.bench.catalog import MODELS
from compilefast.bench.errors import BadInput
from compilefast.bench.results import Breakdown, Workload
from compilefast.bench.settings import DTYPES
from compilefast.bench.variants import COMPILEFAST, Variant
from compilefast.bench.worker import internals, kernel_time, timing
from compilefast.bench.worker.probe import Probe

# Inductor captures a model at its second call and replays it from the third, and the VAE gets one an image.
WARM_UP_IMAGES = 2
WARM_UP_STEPS = 3
TOP_KERNELS = 15


class Session:
    def __init__(self, workload: Workload, variant: Variant, device: str, prompts: list[str]) -> None:
        self.workload = workload
        self.variant = variant
        self.device = device
        self.prompts = prompts
        self.dtype = getattr(torch, DTYPES[workload.dtype])
        self.model: Any = None
        self._captures = 0
        # diffusers imports lazily. This is the moment for it, as the worker holds no GPU memory yet.
        importlib.import_module("diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion")

    def build(self, memory_limit: float | None = None) -> dict[str, Any]:
        if memory_limit and self.device == "cuda":
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory_limit / total))
        workload = self.workload
        self.model = models.build(
            workload.model,
            self.device,
            self.dtype,
            tiny=workload.tiny,
            scheduler=workload.scheduler,
            checkpoint=workload.checkpoint,
            second_checkpoint=workload.second_checkpoint,
        )
        self._release_memory()
        pipe = models.pipelines_of(self.model)[-1]
        facts = {"scheduler_class": type(pipe.scheduler).__name__, "vae_dtype": None}
        if hasattr(pipe, "vae"):
            upcast = hasattr(pipe, "upcast_vae") and pipe.vae.config.force_upcast and workload.dtype == "fp16"
            facts["vae_dtype"] = "fp32" if upcast else workload.dtype
        return facts

    def start(self) -> dict[str, Any]:
        """Apply the variant and make the first image."""
        function, kwargs = _import_function(self.variant.function), self._kwargs(0)
        self._count_captures()
        begun = time.perf_counter()
        pipes = []
        for pipe in models.pipelines_of(self.model):
            returned = function(pipe, **self.variant.options)
            pipes.append(returned if hasattr(returned, "scheduler") else pipe)
        self.model = pipes[0] if len(pipes) == 1 else models.BaseThenRefiner(*pipes)
        self.model(**kwargs)
        timing.synchronize(self.device)
        return {"seconds": time.perf_counter() - begun, "resident_bytes": self._release_memory()}

    def check(self) -> dict[str, Any]:
        """Warm up, then give the outputs that the accuracy gate judges."""
        for _ in range(WARM_UP_IMAGES):
            self._short_image()
        before = self._activity()
        answer = {"outputs": Probe(self.dtype).run(self.model, self._kwargs(0)), "images": self._images()}
        activity = self._activity() - before
        # A full collection over what compiling leaves behind takes longer than an image.
        gc.collect()
        gc.freeze()
        return answer | {"activity": dict(activity), "resident_bytes": self._release_memory()}

    def measure(self, round_index: int) -> dict[str, Any]:
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        # Idle workers hold no cached memory, so refill the allocator, and wake the GPU.
        self._short_image()
        before, retries = self._activity(), self._allocator_retries()
        sample, finite = timing.time_call(self.model, self._kwargs(round_index + 1), self.device)
        answer = {
            "sample": sample,
            "finite": finite,
            "activity": dict(self._activity() - before),
            "short_of_memory": self._allocator_retries() > retries,
            "peak_memory_bytes": self._peak_memory(),
            "rewrites": self._summed("rewrites"),
            "fallbacks": self._summed("fallbacks") | internals.dynamo_fallbacks(),
        }
        self._release_memory()
        return answer

    def breakdown(self) -> Breakdown:
        """The profiler stays attached and slows every launch, so nothing may be timed here afterwards."""
        rate = kernel_time.gemm_tflop_per_s(torch.float8_e4m3fn if self.variant.is_fp8 else self.dtype)
        self._short_image()
        step_ms, decode_ms = kernel_time.of_image(self.model, self._kwargs(0))
        self._release_memory()
        return Breakdown(step_ms, decode_ms, rate)

    def profile(self, trace: str) -> list[tuple[str, int, float]]:
        """Write a Chrome trace of one image, and give the top kernels as (name, calls, ms)."""
        self._short_image()
        with torch.profiler.profile() as profiler:
            self.model(**self._kwargs(0))
            timing.synchronize(self.device)
        profiler.export_chrome_trace(trace)
        self._release_memory()
        on_gpu = self.device == "cuda"
        kernels = [
            (
                event.key,
                event.count,
                (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000,
            )
            for event in profiler.key_averages()
            if event.device_type.name.lower() == self.device and not event.is_user_annotation
        ]
        return sorted(kernels, key=lambda kernel: -kernel[2])[:TOP_KERNELS]

    def reference(self) -> dict[str, Any]:
        """Eager's outputs, and those of the same weights in true fp32. This uses the model up."""
        answer = {"eager": Probe(self.dtype).run(self.model, self._kwargs(0)), "images": self._images()}
        self._make_exact()
        probe = Probe(self.dtype, count_flops=True)
        return answer | {"fp32": probe.run(self.model, self._kwargs(0)), "flops": probe.flops}

    def _make_exact(self) -> None:
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
        for pipe in models.pipelines_of(self.model):
            for component in pipe.components.values():
                if isinstance(component, torch.nn.Module):
                    self._release_memory()
                    component.float()
        self._release_memory()

    def _kwargs(
        self, seed: int, steps: int | None = None, size: tuple[int, int] | None = None
    ) -> dict[str, Any]:
        workload = self.workload
        height, width = size or (workload.height, workload.width)
        return models.call_kwargs(
            workload.model,
            self.device,
            prompt=self.prompts[seed % len(self.prompts)],
            seed=seed,
            height=height,
            width=width,
            steps=steps or workload.steps,
            batch=workload.batch,
        )

    def _short_image(self) -> None:
        steps = max(WARM_UP_STEPS, MODELS[self.workload.model].min_steps)
        self.model(**self._kwargs(0, min(steps, self.workload.steps)))

    def _images(self) -> np.ndarray | None:
        """Whole images are worth looking at only where the weights are trained."""
        if self.workload.weights != "trained":
            return None
        return self.model(**self._kwargs(0), output_type="np").images

    def _count_captures(self) -> None:
        """Count every capture in the process, so that a user's variant is watched like a built-in one."""
        begin = torch.cuda.CUDAGraph.capture_begin

        def counted(graph: torch.cuda.CUDAGraph, *args: Any, **kwargs: Any) -> None:
            self._captures += 1
            begin(graph, *args, **kwargs)

        torch.cuda.CUDAGraph.capture_begin = counted  # type: ignore[method-assign, assignment]

    def _stats(self) -> list[Any]:
        if self.variant.function != COMPILEFAST:
            return []
        return [compilefast.stats(pipe) for pipe in models.pipelines_of(self.model)]

    def _summed(self, field: str) -> dict[str, int]:
        return dict(sum((Counter(getattr(stats, field)) for stats in self._stats()), Counter()))

    def _activity(self) -> Counter[str]:
        recordings = sum(stats.compiles for stats in self._stats())
        return Counter(compiles=recordings + internals.dynamo_compiles(), captures=self._captures)

    def _allocator_retries(self) -> int:
        return torch.cuda.memory_stats().get("num_alloc_retries", 0) if self.device == "cuda" else 0

    def _peak_memory(self) -> int:
        if self.device == "cuda":
            return torch.cuda.max_memory_reserved()  # allocated memory would miss the CUDA graphs' pools
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _release_memory(self) -> int | None:
        """Leave the GPU idle and its spare memory to the other workers, and say how much is still held."""
        if self.device != "cuda":
            return None
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()


def _import_function(path: str) -> Callable[..., Any]:
    module_name, name = path.split(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise BadInput(f"cannot import {module_name}: {error}") from error
    if not callable(getattr(module, name, None)):
        choices = ", ".join(name for name, _ in inspect.getmembers(module, inspect.isfunction))
        raise BadInput(f"{module_name} has no function {name!r}; valid choices: {choices or 'none'}")
    return getattr(module, name)
