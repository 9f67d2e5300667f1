"""Workers that only let time pass, on a made-up H100, for the tests of the scheduler."""

import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import psutil

from compilefast.bench import traffic
from compilefast.bench.catalog import MODELS
from compilefast.bench.results import OK, Breakdown, Environment, Sample, Timed
from compilefast.bench.running import environment, plan, process

TIMED_COMMANDS = ("stream", "changes", "measure")


@dataclass(frozen=True)
class Command:
    log: str  # its name, as in "3-sd15-fused.timed.log"
    workload: object
    name: str
    start: float
    end: float


@dataclass
class Machine:
    now: float = 0.0
    history: list[Command] = field(default_factory=list)
    failures: dict = field(default_factory=dict)  # (end of the log's name, command): a reply to give once

    def install(self, monkeypatch):
        card = Environment("cuda", "Some CPU", "Some GPU", cores=16)
        monkeypatch.setattr(environment, "describe", lambda device: card)
        monkeypatch.setattr(environment, "memory_budget", lambda device: 77.5 * 2**30)
        monkeypatch.setattr(plan, "why_unavailable", lambda variant, device: None)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1, total=1))
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(process, "Worker", lambda log, variables, timeout_s: Worker(self, log.name))
        monkeypatch.setattr(process, "wait_for_any", self.wait_for_any)
        monkeypatch.setattr(process, "stop", lambda workers: None)
        return self

    def wait_for_any(self, workers):
        self.now = max(self.now, min(worker.done_at for worker in workers))

    def seconds(self, worker, command):
        effort = MODELS[worker.workload.model].compile_effort
        is_cold = ".cold" in worker.log or worker.workload.kind == "serving"
        if command == "start" and worker.variant.startup == "minutes" and is_cold:
            return 150 * effort
        return {"open_stream": 300, "soak": 200, "eager_twin": 100, "fp32_twin": 100}.get(command, 5) * effort

    def resident_bytes(self, worker):
        return 2.6 * MODELS[worker.workload.model].parameters


class Worker:
    call = process.Worker.call

    def __init__(self, machine, log):
        self.machine, self.log, self.command = machine, log, None

    def ask(self, command, **arguments):
        vars(self).update(arguments)
        self.command, self.asked_at = command, self.machine.now
        self.done_at = self.asked_at + self.machine.seconds(self, command)
        self.machine.history.append(Command(self.log, self.workload, command, self.asked_at, self.done_at))

    def reply(self):
        if self.machine.now < self.done_at:
            return None
        command, self.command = self.command, None
        for ending, failing in self.machine.failures:
            if self.log.endswith(ending) and failing == command:
                return self.machine.failures.pop((ending, failing))
        return OK, self._answer(command)

    def _answer(self, command):
        if command == "changes":
            return [Timed(request, 1.0) for request in traffic.changes(self.workload)]
        if command == "breakdown":
            return Breakdown({"GEMM": 1.0}, {}, 700.0)
        outputs = {"unet": np.ones(1)}
        if command in ("soak", "eager_twin", "fp32_twin"):
            many = {"outputs": [outputs] * self.soak_requests, "reserved_bytes": [1] * self.soak_requests}
            return many | {"stale": {}, "fallbacks": {}, "short_of_memory": False}
        return {
            **dict.fromkeys(("outputs", "eager", "fp32"), outputs),
            **dict.fromkeys(("vae_dtype", "scheduler_class", "images", "flops", "peak_memory_bytes")),
            **{key: {} for key in ("activity", "rewrites", "fallbacks")},
            "seconds": self.done_at - self.asked_at,
            "resident_bytes": self.machine.resident_bytes(self),
            "timed": [],
            "sample": Sample(1000.0, 900.0, 10),
            "finite": True,
            "short_of_memory": False,
        }
