"""The commands that a worker answers. Each returns plain data for the runner to record."""

import gc
import importlib
import inspect
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import diffusers
import psutil
import torch

from compilefast.api import component_reports
from compilefast.bench import models
from compilefast.bench.errors import BadInput
from compilefast.bench.models.catalog import DENOISERS, DTYPES, MODELS, OWN
from compilefast.bench.models.pipelines import BaseThenRefiner, Wrapped, upcasts_vae
from compilefast.bench.results import Breakdown, Workload
from compilefast.bench.variants import OFFLOADS, Variant, setup_function
from compilefast.bench.worker import blocks, internals, kernel_time, ranks, timing
from compilefast.bench.worker.patching import calls_intercepted, intercepted
from compilefast.bench.worker.probe import Probe, pixels_of
from compilefast.counters import ComponentReport

# Inductor captures a model at its second call and replays it from the third, and the VAE gets one an image.
WARM_UP_IMAGES = 2
WARM_UP_STEPS = 3
TOP_KERNELS = 15
JUDGED_SEED = 1  # the first round's, and not that of the images which warm up


@dataclass(eq=False)
class Session:
    workload: Workload
    variant: Variant
    device: str
    prompts: list[str]
    requests: int = 0  # of a serving workload's endurance test
    model: Any = None  # a pipeline, or what calls one
    _captures: int = 0
    _is_in_fp32: bool = False  # converted, to serve as the reference
    _timed_images: set[int] = field(default_factory=set)
    _for_life: ExitStack = field(default_factory=ExitStack)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, DTYPES[self.workload.dtype])

    def build(self, memory_cap: float | None = None, skips_setup: bool = False) -> dict[str, Any]:
        if skips_setup:
            self.workload = replace(self.workload, setup=None)
        ranks.take_place(self.variant, self.device, self._for_life)
        if memory_cap and self.device == "cuda":
            total = torch.cuda.get_device_properties().total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory_cap / total))
        self._build_model()
        self._set_up()
        pipe = models.pipelines_of(self.model)[-1]
        vae_dtype = ("fp32" if upcasts_vae(pipe) else self.workload.dtype) if hasattr(pipe, "vae") else None
        return {"scheduler_class": type(pipe.scheduler).__name__, "vae_dtype": vae_dtype}

    def start(self) -> dict[str, Any]:
        """Apply the variant and make the first image."""
        function, kwargs = _import_function(self.variant.function), self._kwargs(0)
        self._count_captures()
        begun, counter = time.monotonic(), time.perf_counter()
        pipes = []
        for pipe in models.pipelines_of(self.model):
            returned = function(pipe, **self.variant.options)
            if not isinstance(returned, diffusers.DiffusionPipeline):
                is_wrapper = callable(returned) and not isinstance(returned, torch.nn.Module)
                returned = Wrapped(returned, pipe) if is_wrapper else pipe
            pipes.append(returned)
        self.model = pipes[0] if len(pipes) == 1 else BaseThenRefiner(*pipes)
        self.model(**kwargs)
        timing.synchronize(self.device)
        seconds = time.perf_counter() - counter
        return {"begun": begun, "seconds": seconds, "resident_bytes": self._release_memory()}

    def check(self) -> dict[str, Any]:
        """Warm up, then give the outputs that the accuracy gate judges."""
        self._warm_up(0)
        before = self._activity()
        answer = {"outputs": Probe(self.dtype).run(self.model, self._kwargs(0)), **self._finished_image()}
        activity = self._activity() - before
        # A full collection over what compiling leaves behind takes longer than an image.
        gc.collect()
        gc.freeze()
        return answer | {"activity": dict(activity), "resident_bytes": self._release_memory()}

    def measure(self, round_index: int) -> dict[str, Any]:
        self._reset_peak_memory()
        # Idle workers hold no cached memory, so refill the allocator, and wake the GPU.
        if self.workload.model == OWN:  # some do not pad prompts, and so have new shapes for each
            self._warm_up(round_index + 1)
        else:
            self._short_image()
        before, retries, calls = self._activity(), self._allocator_retries(), self._calls()
        sample, finite, images = timing.time_call(self.model, self._kwargs(round_index + 1), self.device)
        pixels = pixels_of(images)
        checksum = zlib.crc32(pixels.tobytes())
        answer = {
            "sample": replace(sample, prompt=self._prompt(round_index + 1)),
            "finite": finite,
            "images": pixels,
            "is_repeat": checksum in self._timed_images,
            "activity": dict(self._activity() - before),
            "short_of_memory": self._allocator_retries() > retries,
            "peak_memory_bytes": self._peak_memory(),
            "explained": [f"{part.name}: {note}" for part in self._reports() for note in part.notes],
            "rewrites": self._summed("rewrites"),
            "fallbacks": self._summed("fallbacks") | internals.dynamo_fallbacks(),
        }
        if self.variant.ranks > 1:
            answer["exchanges"] = ranks.exchanges(self._calls() - calls)
        self._timed_images.add(checksum)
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
        microseconds = "self_device_time_total" if self.device == "cuda" else "self_cpu_time_total"
        kernels = [
            (event.key, event.count, getattr(event, microseconds) / 1000)
            for event in profiler.key_averages()
            if event.device_type.name.lower() == self.device and not event.is_user_annotation
        ]
        return sorted(kernels, key=lambda kernel: -kernel[2])[:TOP_KERNELS]

    def reference(self) -> dict[str, Any]:
        """Eager's outputs, and those of the same weights in fp32. This uses the model up."""
        answer: dict[str, Any] = {"eager": Probe(self.dtype).run(self.model, self._kwargs(0))}
        self._release_memory()
        self._reset_peak_memory()
        draws: list[torch.Tensor] = []

        def recorded(randn: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
            draws.append(randn(*args, **kwargs))
            return draws[-1].clone()

        def replayed(randn: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
            """One seed can give other noise in another dtype."""
            return randn(*args, **kwargs).copy_(draws.pop(0))

        with intercepted(torch, "randn", recorded):
            answer |= self._finished_image() | {"peak_memory_bytes": self._peak_memory()}
        self._convert_to_fp32()
        probe = Probe(self.dtype, count_flops=True)
        with tf32(False):
            answer |= {"fp32": probe.run(self.model, self._kwargs(0)), "flops": probe.flops}
        # As a yardstick for rounding, TF32 serves as well, and takes a third of the time.
        with tf32(True), intercepted(torch, "randn", replayed):
            return answer | {"fp32_images": self._finished_image()["images"]}

    def _finished_image(self) -> dict[str, Any]:
        """A whole image. No hook can count calls inside a CUDA graph, so distinct outputs are counted."""
        outputs = set()

        def counted(denoiser: Any, *args: Any, **kwargs: Any) -> Any:
            output = denoiser(*args, **kwargs)
            outputs.add(hash(internals.float_tensors(output)[0].float().cpu().numpy().tobytes()))
            return output

        with ExitStack() as stack:
            for pipe in models.pipelines_of(self.model):
                for name in DENOISERS:
                    stack.enter_context(calls_intercepted(pipe, name, counted))
            kwargs = self._kwargs(JUDGED_SEED) | {"output_type": "np"}
            sample, _, images = timing.time_call(self.model, kwargs, self.device)
        return {"images": pixels_of(images), "denoiser_calls": len(outputs), "sample": sample}

    def _build_model(self) -> None:
        workload = self.workload
        self.model = models.build(
            workload.model,
            "cpu" if workload.checkpoint and workload.setup in OFFLOADS else self.device,  # it may not fit
            self.dtype,
            tiny=workload.tiny,
            scheduler=workload.scheduler,
            checkpoint=workload.checkpoint,
            second_checkpoint=workload.second_checkpoint,
        )

    def _set_up(self) -> None:
        if self.workload.setup:
            for pipe in models.pipelines_of(self.model):
                _import_function(setup_function(self.workload.setup))(pipe, self.device)
        self._release_memory()

    def _convert_to_fp32(self) -> None:
        self._is_in_fp32 = True
        if self.workload.setup:  # its hooks may hold the weights, or know their dtype
            self.model = None
            gc.collect()
            self._release_memory()
            self._build_model()
        for pipe in models.pipelines_of(self.model):
            for name, component in pipe.components.items():
                if not isinstance(component, torch.nn.Module):
                    continue
                self._release_memory()
                if hasattr(pipe, "transformer") and name != "vae":  # its text encoders can be as large
                    blocks.convert_to_fp32(component)
                else:
                    component.float()
        self._set_up()

    def _kwargs(self, seed: int, **changes: Any) -> dict[str, Any]:
        """The arguments of the workload's call, perhaps with another size or number of steps."""
        usual = {name: getattr(self.workload, name) for name in ("height", "width", "steps", "batch", "tiny")}
        usual |= {"prompt": self._prompt(seed), "seed": seed, "dtype": self.dtype}
        kwargs = models.call_kwargs(self.workload.model, self.device, **usual | changes)
        return internals.in_fp32(kwargs) if self._is_in_fp32 else kwargs

    def _prompt(self, seed: int) -> str:
        return self.prompts[seed % len(self.prompts)]

    def _warm_up(self, seed: int) -> None:
        for _ in range(WARM_UP_IMAGES):
            self._short_image(seed)

    def _short_image(self, seed: int = 0) -> None:
        # An offloaded model starts afresh at each image, and a short one would move all its weights too.
        if self.workload.setup in OFFLOADS and self.workload.model != OWN:
            return
        steps = max(WARM_UP_STEPS, MODELS[self.workload.model].min_steps)
        self.model(**self._kwargs(seed, steps=min(steps, self.workload.steps)))

    def _count_captures(self) -> None:
        """Count every capture in the process, so that a user's variant is watched like a built-in one."""
        begin = torch.cuda.CUDAGraph.capture_begin

        def counted(graph: torch.cuda.CUDAGraph, *args: Any, **kwargs: Any) -> None:
            self._captures += 1
            begin(graph, *args, **kwargs)

        torch.cuda.CUDAGraph.capture_begin = counted  # type: ignore[method-assign, assignment]

    def _reports(self) -> list[ComponentReport]:
        """What `explain` shows of the components that have run, also where a user's variant compiled them."""
        pipes = models.pipelines_of(self.model)
        return [report for pipe in pipes for report in component_reports(pipe) if report.stats.calls]

    def _summed(self, name: str) -> dict[str, int]:
        return dict(sum((Counter(getattr(part.stats, name)) for part in self._reports()), Counter()))

    def _calls(self) -> Counter[str]:
        return Counter({part.name: part.stats.calls for part in self._reports()})

    def _activity(self) -> Counter[str]:
        stats = [part.stats for part in self._reports()]
        compiles = sum(each.compiles for each in stats) + internals.dynamo_compiles()
        # On some releases of torch, compilefast captures through the driver.
        captures = max(self._captures, sum(each.captures for each in stats))
        # Graphs leave with offloaded weights, so there a capture is part of every image.
        return Counter(compiles=compiles, captures=0 if self.workload.setup in OFFLOADS else captures)

    def _allocator_retries(self) -> int:
        return torch.cuda.memory_stats().get("num_alloc_retries", 0) if self.device == "cuda" else 0

    def _reset_peak_memory(self) -> None:
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def _peak_memory(self) -> int:
        if self.device == "cuda":
            return torch.cuda.max_memory_reserved()  # allocated memory would miss the CUDA graphs' pools
        return _peak_resident_bytes()

    def _release_memory(self) -> int | None:
        """Leave the GPU idle and its spare memory to the other workers, and say how much is still held."""
        if self.device != "cuda":
            return None
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    convolutions, products = torch.backends.cudnn, torch.backends.cuda.matmul
    before = convolutions.allow_tf32, products.allow_tf32
    convolutions.allow_tf32 = products.allow_tf32 = allowed
    try:
        yield
    finally:
        convolutions.allow_tf32, products.allow_tf32 = before


def _peak_resident_bytes() -> int:
    try:
        import resource
    except ImportError:  # Windows, the only system on which psutil knows the peak
        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _import_function(path: str) -> Callable[..., Any]:
    module_name, name = path.split(":")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise BadInput(f"cannot import {module_name}: {error}") from error
    if not callable(getattr(module, name, None)):
        public = [each for each, _ in inspect.getmembers(module, inspect.isfunction) if each[0] != "_"]
        raise BadInput(
            f"{module_name} has no function {name!r}; valid choices: {', '.join(public) or 'none'}"
        )
    return getattr(module, name)
