"""The further commands of a worker whose requests change in size, prompt length and LoRA."""

import inspect
import time
from collections import Counter
from typing import Any

import numpy as np
import psutil
import torch

from compilefast.bench import models, traffic
from compilefast.bench.results import Request, Timed
from compilefast.bench.worker import timing
from compilefast.bench.worker.loras import Loras
from compilefast.bench.worker.probe import Probe
from compilefast.bench.worker.session import Session, tf32

KEPT_VALUES = 2**15  # about so many of each output: whole images would be gigabytes


class ServingSession(Session):
    _streamed = 1  # `start` makes the stream's first image
    _has_lora_rounds = False

    def build(self, memory_cap: float | None = None, skips_setup: bool = False) -> dict[str, Any]:
        facts = super().build(memory_cap, skips_setup)
        self._loras = Loras(self.model, self.device, self.dtype)
        return facts

    def open_stream(self) -> dict[str, Any]:
        return self.stream(end=traffic.STREAM_OPENING)

    def stream(self, end: int | None = None) -> dict[str, Any]:
        requests = list(enumerate(traffic.stream(self.workload)))[self._streamed : end]
        timed = [self._timed(request, seed) for seed, request in requests]
        self._streamed += len(timed)
        return {"timed": timed, "resident_bytes": self._release_memory()}

    def changes(self) -> list[Timed]:
        timed = [self._timed(request, seed) for seed, request in enumerate(traffic.changes(self.workload))]
        self._set_lora(None)
        self._has_lora_rounds = True
        return timed

    def measure(self, round_index: int) -> dict[str, Any]:
        """One image with no LoRA and, after `changes`, one with a LoRA. They take turns to go first."""
        if not self._has_lora_rounds:
            return super().measure(round_index)
        answers = {}
        for lora in (1, None) if round_index % 2 else (None, 1):
            self._set_lora(lora)
            answers[lora] = super().measure(round_index)
        plain, adapted = answers[None], answers[1]
        return plain | {
            "lora_sample": adapted["sample"],
            "finite": plain["finite"] and adapted["finite"],
            "short_of_memory": plain["short_of_memory"] or adapted["short_of_memory"],
            "peak_memory_bytes": None,  # what the LoRA left behind would count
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
        """The endurance test's outputs and, at each switch, what the settings before it would have given."""
        outputs, stale = [], {}
        for seed, request in enumerate(traffic.endurance(self.workload, self.requests)):
            if self._loras.differ_from(request):
                self._release_memory()  # blocks of past sizes would crowd out the other workers
                if with_stale and seed:
                    stale[seed] = self._outputs(request, seed)
            self._loras.set_for(request, self.model)
            outputs.append(self._outputs(request, seed))
        return {"outputs": outputs, "stale": stale}

    def _set_lora(self, lora: int | None) -> None:
        self._loras.set_for(Request(self.workload.height, self.workload.width, lora=lora), self.model)
        self._warm_up(0)
        self._release_memory()

    def _timed(self, request: Request, seed: int) -> Timed:
        begun = time.perf_counter()
        self._loras.set_for(request, self.model)
        timing.synchronize(self.device)
        setup_ms = 1000 * (time.perf_counter() - begun)
        before = self._activity()
        sample, finite, _ = timing.time_call(self.model, self._request_kwargs(request, seed), self.device)
        return Timed(
            request, sample.wall_ms, setup_ms, finite, recordings=(self._activity() - before)["compiles"]
        )

    def _outputs(self, request: Request, seed: int) -> dict[str, np.ndarray]:
        kwargs = self._request_kwargs(request, seed, steps=traffic.ENDURANCE_STEPS)
        outputs = Probe(self.dtype, seed=seed).run(self.model, kwargs)
        # A stride that neither 2 nor 3 divides meets every colour, and every phase of the upsamplers.
        return {
            name: each[:: len(each) // (6 * KEPT_VALUES) * 6 + 1].copy() for name, each in outputs.items()
        }

    def _request_kwargs(self, request: Request, seed: int, **changes: int) -> dict[str, Any]:
        kwargs = self._kwargs(
            seed, height=request.height, width=request.width, tokens=request.tokens, **changes
        )
        if hasattr(models.pipelines_of(self.model)[0], "controlnet"):
            kwargs["controlnet_conditioning_scale"] = self._loras.adapter_scale
        if request.call_scale is not None:
            taken = inspect.signature(models.pipelines_of(self.model)[0].__call__).parameters
            kwargs |= {
                key: {"scale": request.call_scale} for key in taken if key.endswith("attention_kwargs")
            }
        return kwargs

    def _reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved() if self.device == "cuda" else psutil.Process().memory_info().rss
