"""Workers that only let time pass, on a made-up H100, for the tests of the scheduler."""

import contextlib
import time
from dataclasses import dataclass, field

import numpy as np

from compilefast.bench import traffic
from compilefast.bench.models.catalog import MODELS
from compilefast.bench.results import OK, Breakdown, Environment, Sample, Timed
from compilefast.bench.running import process

TIMED_COMMANDS = ("stream", "changes", "measure")
EAGER_PEAK_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Command:
    log: str  # its name, as in "3-sd15-fused.timed.log"
    workload: object
    name: str
    start: float
    end: float
    arguments: dict


@dataclass
class Machine:
    now: float = 0.0
    history: list[Command] = field(default_factory=list)
    pauses: list = field(default_factory=list)  # (the log's name, start, end)
    failures: dict = field(default_factory=dict)  # (end of the log's name, command): a reply to give once

    is_all_cold: bool = False

    card = Environment("cuda", "Some CPU", "Some GPU", cores=16)

    def install(self, monkeypatch):
        running = "compilefast.bench.running"
        monkeypatch.setattr(f"{running}.environment.describe", lambda device: self.card)
        monkeypatch.setattr(f"{running}.environment.free_memory", lambda device: 77.5 * 2**30)
        monkeypatch.setattr(f"{running}.plan.why_unavailable", lambda variant, device: None)
        monkeypatch.setattr(f"{running}.runner.Runner._host_has_room", lambda runner: True)
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(process, "Worker", lambda log, *_: Worker(self, log.name))
        monkeypatch.setattr(process, "wait_for_any", self.wait_for_any)
        monkeypatch.setattr(process, "stop", lambda workers: None)
        monkeypatch.setattr(process, "paused", self.paused)
        return self

    @contextlib.contextmanager
    def paused(self, workers):
        begun = self.now
        yield
        for worker in workers:
            worker.pauses.append((begun, self.now))
            worker.done_at += self.now - begun
        self.pauses += [(worker.log, begun, self.now) for worker in workers]

    def wait_for_any(self, workers):
        self.now = max(self.now, min(worker.done_at for worker in workers))

    def seconds(self, worker, command):
        effort = MODELS[worker.workload.model].compile_effort
        is_cold = ".cold" in worker.log or worker.workload.kind == "serving" or self.is_all_cold
        if command == "start" and worker.variant.startup == "minutes" and is_cold:
            return 150 * effort
        long = {"open_stream": 300, "endurance": 200, "eager_endurance": 100, "fp32_endurance": 100}
        return long.get(command, 5) * effort


class Worker:
    call = process.Worker.call

    def __init__(self, machine, log):
        self.machine, self.log, self.command = machine, log, None
        self.pauses = []

    def ask(self, command, **arguments):
        vars(self).update(arguments)
        self.command, self.asked_at = command, self.machine.now
        self.done_at = self.asked_at + self.machine.seconds(self, command)
        asked = Command(self.log, self.workload, command, self.asked_at, self.done_at, arguments)
        self.machine.history.append(asked)

    def reply(self):
        if self.machine.now < self.done_at:
            return None
        command, self.command = self.command, None
        for ending, failing in self.machine.failures:
            if self.log.endswith(ending) and failing == command:
                return self.machine.failures.pop((ending, failing))
        answer = answer_to(command, self.workload, self.requests, self.done_at - self.asked_at)
        return OK, answer | {"begun": self.asked_at} if command == "start" else answer


def answer_to(command, workload, requests=0, seconds=1.0):
    if command == "changes":
        return [Timed(request, 1.0) for request in traffic.changes(workload)]
    if command == "breakdown":
        return Breakdown({"GEMM": 1.0}, {}, 700.0)
    outputs = {"unet": np.ones(1)}
    if command.endswith("endurance"):
        many = {"outputs": [outputs] * requests, "reserved_bytes": [1] * requests}
        return many | {"stale": {}, "fallbacks": {}, "short_of_memory": False}
    return {
        **dict.fromkeys(("outputs", "eager", "fp32"), outputs),
        **dict.fromkeys(("images", "fp32_images"), np.linspace(0, 1, 12).reshape(1, 2, 2, 3)),
        "denoiser_calls": 10,
        **dict.fromkeys(("vae_dtype", "scheduler_class", "flops")),
        **dict.fromkeys(("short_of_memory", "is_repeat"), False),
        **{key: {} for key in ("activity", "rewrites", "fallbacks")},
        "seconds": seconds,
        "resident_bytes": 0 if workload.tiny else 2.6 * MODELS[workload.model].parameters,
        "peak_memory_bytes": EAGER_PEAK_BYTES,
        "timed": [],
        "explained": [],
        "sample": Sample(1000.0, 900.0, 10),
        "finite": True,
    }
