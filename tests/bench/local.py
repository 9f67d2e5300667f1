"""Workers that answer within this process, since a real one spends seconds on its imports."""

import gc
import time
from dataclasses import dataclass, field

import torch

from compilefast.bench import traffic
from compilefast.bench.results import OK
from compilefast.bench.running import process
from compilefast.bench.running.jobs import REFERENCES
from compilefast.bench.worker import __main__ as worker
from compilefast.bench.worker import internals, session

_references = {}  # they depend on no variant, so tests share them


@dataclass
class Workers:
    failures: dict = field(default_factory=dict)  # command: a reply to give once in place of its own
    asked: list = field(default_factory=list)
    sessions: list = field(default_factory=list)

    def install(self, monkeypatch):
        # A worker owns its process, and its variant may change these for good.
        for name in ("collect", "freeze"):
            monkeypatch.setattr(gc, name, lambda *_: None)
        monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", torch.cuda.CUDAGraph.capture_begin)
        monkeypatch.setattr(torch.nn.functional, "group_norm", torch.nn.functional.group_norm)
        monkeypatch.setitem(internals.counters, "graph_break", type(internals.counters["graph_break"])())
        monkeypatch.setattr(traffic, "_STREAM_ORDER", "abba")  # each further size costs a recording
        monkeypatch.setattr(session, "WARM_UP_IMAGES", 1)  # only CUDA graphs need more
        monkeypatch.setattr(session, "WARM_UP_STEPS", 2)
        monkeypatch.setattr(process, "Worker", lambda log, *_: Worker(self, log.suffixes[-2][1:]))
        monkeypatch.setattr(process, "wait_for_any", lambda workers: None)
        monkeypatch.setattr(process, "stop", lambda workers: None)
        return self


def reference(role, **settings):
    key = role, repr(sorted(settings.items()))
    if key not in _references:
        eager = worker.load_session(**settings)
        eager.build()
        _references[key] = getattr(eager, role)()
    return _references[key]


class Worker:
    call = process.Worker.call

    def __init__(self, workers, role):
        self.workers, self.role, self.command = workers, role, None
        self.pauses = []

    def ask(self, command, **arguments):
        self.command, self.asked_at = command, time.monotonic()
        self.workers.asked.append(command)
        try:
            self._reply = self.workers.failures.pop(command, None) or (OK, self._answer(command, arguments))
        except Exception as error:
            self._reply = worker.failure_of(error)

    def reply(self):
        self.command = None
        return self._reply

    def _answer(self, command, arguments):
        if command == "load":
            self.settings, self.session = arguments, worker.load_session(**arguments)
            return self.workers.sessions.append(self.session)
        if self.role in REFERENCES:
            return None if command == "build" else reference(self.role, **self.settings)
        return getattr(self.session, command)(**arguments)
