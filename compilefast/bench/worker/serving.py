"""The further commands of a worker whose requests change in size and LoRA."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch

from compilefast.bench import traffic
from compilefast.bench.results import Request, Timed
from compilefast.bench.worker import timing
from compilefast.bench.worker.loras import Loras
from compilefast.bench.worker.patching import calls_intercepted, intercepted
from compilefast.bench.worker.session import Session, tf32

# Whole images would be gigabytes. An odd stride meets every phase of the decoder's upsamplers, and one
# under 8 gives each size its own shape.
PIXEL_STRIDE = 5


class ServingSession(Session):
    _streamed = 1  # `start` makes the stream's first image
    _with_lora: "ServingSession | None" = None

    def build(self, memory_cap: float | None = None) -> dict[str, Any]:
        facts = super().build(memory_cap)
        self._loras = Loras(self.model.unet, self.device, self.dtype)
        return facts

    def open_stream(self) -> dict[str, Any]:
        return self.stream(end=traffic.STREAM_OPENING)

    def stream(self, end: int | None = None) -> dict[str, Any]:
        requests = list(enumerate(traffic.stream(self.workload)))[self._streamed : end]
        timed = [self._timed(request, seed) for seed, request in requests]
        self._streamed += len(timed)
        return {"timed": timed, "resident_bytes": self._release_memory()}

    def changes(self) -> list[Timed]:
        """On a second pipeline: even a disabled LoRA costs time, so the baseline must never have had one."""
        other = self._with_lora = ServingSession(self.workload, self.variant, self.device, self.prompts)
        other.build()
        other.start()
        timed = [other._timed(request, seed) for seed, request in enumerate(traffic.changes(self.workload))]
        other._loras.delete_unused(other.model)  # the rounds are to show the cost of one LoRA
        self._release_memory()
        return timed

    def measure(self, round_index: int) -> dict[str, Any]:
        """One image with no LoRA and, after `changes`, one with a LoRA. They take turns to go first."""
        if self._with_lora is None:
            return super().measure(round_index)
        order = [self._with_lora, self] if round_index % 2 else [self, self._with_lora]
        answers = {session: Session.measure(session, round_index) for session in order}
        plain, adapted = answers[self], answers[self._with_lora]
        return plain | {
            "lora_sample": adapted["sample"],
            "finite": plain["finite"] and adapted["finite"],
            "short_of_memory": plain["short_of_memory"] or adapted["short_of_memory"],
            "peak_memory_bytes": None,  # it would be that of two pipelines
            **{key: dict(Counter(plain[key]) | Counter(adapted[key])) for key in ("activity", "fallbacks")},
        }

    def endurance(self) -> dict[str, Any]:
        """Nothing is released between requests, so that reserved memory is what a server would see."""
        outputs, reserved, retries = [], [], self._allocator_retries()
        for seed, request in enumerate(traffic.endurance(self.workload, self.requests)):
            self._loras.set_for(request, self.model)
            outputs.append(self._outputs(request, seed))
            reserved.append(self._reserved_bytes())
        return {
            "outputs": outputs,
            "reserved_bytes": reserved,
            "fallbacks": self._summed("fallbacks"),
            "short_of_memory": self._allocator_retries() > retries,
        }

    def eager_endurance(self) -> dict[str, Any]:
        return self._expected(with_stale=True)

    def fp32_endurance(self) -> dict[str, Any]:
        self._convert_to_fp32()
        with tf32(False):
            return self._expected(with_stale=False)

    def _expected(self, with_stale: bool) -> dict[str, Any]:
        """The endurance test's outputs and, at each switch, what the LoRA before it would have given."""
        outputs, stale = [], {}
        for seed, request in enumerate(traffic.endurance(self.workload, self.requests)):
            if self._loras.differ_from(request):
                self._release_memory()  # blocks of past sizes would crowd out the other workers
                if with_stale and seed:
                    stale[seed] = self._outputs(request, seed)
            self._loras.set_for(request, self.model)
            outputs.append(self._outputs(request, seed))
        return {"outputs": outputs, "stale": stale}

    def _timed(self, request: Request, seed: int) -> Timed:
        begun = time.perf_counter()
        self._loras.set_for(request, self.model)
        timing.synchronize(self.device)
        setup_ms = 1000 * (time.perf_counter() - begun)
        sample, finite, _ = timing.time_call(self.model, self._request_kwargs(request, seed), self.device)
        return Timed(request, sample.wall_ms, setup_ms, finite)

    def _outputs(self, request: Request, seed: int) -> dict[str, np.ndarray]:
        kept: dict[str, torch.Tensor] = {}

        def model_input(scale: Callable[..., Any], latents: torch.Tensor, timestep: Any) -> torch.Tensor:
            """After the first step, every run's is the same again, so that no error is carried into it."""
            if "unet" not in kept:
                return scale(latents, timestep)
            noise = self._noise(request, self.requests + seed)
            return torch.cat([noise] * (len(latents) // len(noise)))

        def denoise(unet: Any, *args: Any, **kwargs: Any) -> Any:
            """The last step hardly moves the latents, so a fault in it shows only in its own output."""
            output = unet(*args, **kwargs)
            kept["unet"] = output[0].clone()
            return output

        def decode(method: Callable[..., Any], latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            kept["latents"] = latents.clone()
            return method(latents, *args, **kwargs)

        kwargs = self._request_kwargs(request, seed, steps=traffic.ENDURANCE_STEPS)
        kwargs |= {"latents": self._noise(request, seed), "output_type": "pt"}
        with (
            intercepted(self.model.scheduler, "scale_model_input", model_input),
            calls_intercepted(self.model, "unet", denoise),
            intercepted(self.model.vae, "decode", decode),
        ):
            kept["image"] = self.model(**kwargs).images[..., ::PIXEL_STRIDE, ::PIXEL_STRIDE]
        return {name: tensor.float().contiguous().cpu().numpy() for name, tensor in kept.items()}

    def _noise(self, request: Request, seed: int) -> torch.Tensor:
        """Rounded to the workload's dtype, so that the fp32 reference starts from the same values."""
        unet, factor = self.model.unet, self.model.vae_scale_factor
        sides = request.height // factor, request.width // factor
        shape = self.workload.batch, unet.config.in_channels, *sides
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return noise.to(self.dtype).to(self.device, unet.dtype)

    def _request_kwargs(self, request: Request, seed: int, **changes: int) -> dict[str, Any]:
        kwargs = self._kwargs(seed, height=request.height, width=request.width, **changes)
        if request.call_scale is not None:
            kwargs["cross_attention_kwargs"] = {"scale": request.call_scale}
        return kwargs

    def _reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved() if self.device == "cuda" else psutil.Process().memory_info().rss
