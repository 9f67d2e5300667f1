"""Serving runs. Workers answer within this process, since each real one costs seconds to start."""

import gc
import tempfile
import time
from itertools import pairwise

import pytest
import torch

from compilefast.bench import results, suite, traffic
from compilefast.bench.results import OK, OUT_OF_MEMORY, Serving
from compilefast.bench.running import plan, process, soak
from compilefast.bench.settings import workload_of
from compilefast.bench.variants import VARIANTS, Variant
from compilefast.bench.worker import __main__ as worker
from compilefast.bench.worker import loras, recipes
from compilefast.bench.worker.serving import ServingSession
from tests.bench import made_up

OWN = "tests.bench.own_variants:"
SHORT = ["--suite", "serving", "--device", "cpu", "--models", "sd15", "--steps", "1", "--requests", "20"]


@pytest.fixture(autouse=True)
def process_left_as_it_was(monkeypatch, tmp_path):
    for name in ("collect", "freeze"):
        monkeypatch.setattr(gc, name, lambda *_: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", torch.cuda.CUDAGraph.capture_begin)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def local_workers(monkeypatch):
    """Gives the class, whose `failures` are replies to give once in place of a command's own."""

    class LocalWorker:
        failures, asked, sessions = {}, [], []
        call = process.Worker.call

        def __init__(self, *_):
            self.command = None

        def ask(self, command, **arguments):
            self.command, self.asked_at = command, time.monotonic()
            self.asked.append(command)
            if command in self.failures:
                self._reply = self.failures.pop(command)
            elif command == "load":
                self._session, self._reply = worker._load(**arguments), (OK, None)
                self.sessions.append(self._session)
            else:
                self._reply = OK, getattr(self._session, command)(**arguments)

        def reply(self):
            self.command = None
            return self._reply

    monkeypatch.setattr(traffic, "_STREAM_ORDER", "abba")  # each further size costs a recording
    monkeypatch.setattr(process, "Worker", LocalWorker)
    monkeypatch.setattr(process, "wait_for_any", lambda workers: None)
    monkeypatch.setattr(process, "stop", lambda workers: None)
    return LocalWorker


def session_of(workload, variant):
    session = ServingSession(workload, variant, "cpu", ["first", "second"], soak_requests=20)
    session.build()
    return session


def twins_of(workload):
    eager, fp32 = (session_of(workload, VARIANTS["eager"]) for _ in range(2))
    return eager.eager_twin(), fp32.fp32_twin()


def soaked(workload, variant, twins):
    session = session_of(workload, variant)
    session.start()
    return soak.checks_of(workload, session.soak(), *twins)


def test_a_run_measures_every_bar_though_its_twin_first_ran_out_of_memory(bench, tmp_path, local_workers):
    file = tmp_path / "run.json"
    local_workers.failures["eager_twin"] = OUT_OF_MEMORY, "CUDA out of memory"
    words = [*SHORT, "--variants", "eager", "fused", "--rounds", "2", "--memory", "64", "-o", file]
    code, output, log = bench(*words)
    eager, fused = results.read(file).rows
    assert (code, eager.status, fused.status) == (0, "ok", "ok")
    assert "it will be tried alone" in log
    assert "Serving bars" in output and "not measured" not in output
    for row in (eager, fused):
        assert [timed.request for timed in row.serving.stream] == traffic.stream(row.workload)
    assert (eager.serving.changes, eager.serving.soak) == ([], [])
    assert [timed.request for timed in fused.serving.changes] == traffic.changes(fused.workload)
    assert [sample.seed for sample in fused.serving.lora_samples] == [1, 2]
    assert (len(fused.serving.soak), fused.serving.soak_fallbacks) == (20, {})
    assert "merge_lora" not in fused.rewrites, "the baseline of the LoRA rounds had a LoRA"
    (adapted,) = filter(None, (session._with_lora for session in local_workers.sessions))
    assert adapted.model.get_active_adapters() == adapted.model.get_list_adapters()["unet"] == ["lora1"]
    assert adapted._summed("rewrites")["merge_lora"]
    asked = local_workers.asked
    assert asked.index("stream") > max(asked.index("soak"), asked.index("fp32_twin"))
    assert "requests 20, and this run 40" in bench(*words, "--resume", "--requests", "40")[2]


def test_a_variant_that_ignores_lora_switches_is_inaccurate(bench, tmp_path, local_workers):
    file = tmp_path / "run.json"
    code, output, _ = bench(*SHORT, "--variants", f"{OWN}ignores_lora_switches", "--rounds", "2", "-o", file)
    (row,) = results.read(file).rows
    assert (code, row.status) == (1, "inaccurate")
    assert row.cause.startswith("16 of 20 soak requests differ from eager; in request 5")
    assert [bool(check.fault) for check in row.serving.soak] == [
        check.request.lora != 1 for check in row.serving.soak
    ]
    assert "16 (missed)" in output


def test_a_stale_size_differs_in_half_precision_too():
    workload = workload_of({"model": "sdxl", "kind": "serving", "dtype": "bf16", "steps": 1}, "cpu")
    eager, fp32 = twins_of(workload)
    checks = soaked(workload, Variant("stale", f"{OWN}keeps_its_first_size"), (eager, fp32))
    moved = [(check.request.height, check.request.width) != (64, 64) for check in checks]
    assert any(moved) and ["over twice eager's" in check.fault for check in checks] == moved

    reserved = {"reserved_bytes": [1] * 20}
    assert not any(check.fault for check in soak.checks_of(workload, eager | reserved, eager, fp32))
    one_late = {"outputs": [eager["outputs"][0], *eager["outputs"][:-1]]}
    assert "missing" in soak.checks_of(workload, one_late | reserved, eager, fp32)[1].fault


def test_a_small_fault_in_the_second_step_alone_differs():
    workload = workload_of({"model": "sd15", "kind": "serving"}, "cpu")
    eager = session_of(workload, VARIANTS["eager"]).eager_twin()
    checks = soaked(workload, Variant("late", f"{OWN}errs_after_its_first_step"), (eager, eager))
    assert all("the unet error" in check.fault for check in checks)


def test_a_soak_that_could_not_see_a_stale_lora_does_not_pass(monkeypatch):
    monkeypatch.setattr(loras, "STRENGTH", 0.0)
    workload = workload_of({"model": "sd15", "kind": "serving"}, "cpu")
    eager = session_of(workload, VARIANTS["eager"]).eager_twin()
    checks = soak.checks_of(workload, eager | {"reserved_bytes": [1] * 20}, eager, eager)
    assert "would have passed too" in soak.why_wrong(Serving(20, soak=checks))


def test_loading_a_lora_is_left_out_of_the_latency(monkeypatch):
    session, clock = session_of(workload_of({"model": "sd15", "steps": 1}, "cpu"), VARIANTS["eager"]), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    session.model.set_adapters = lambda *_: clock.__setitem__(0, clock[0] + 100)
    session.model.unet.register_forward_hook(lambda *_: clock.__setitem__(0, clock[0] + 1))
    timed = session._timed(results.Request(64, 64, lora=1), seed=0)
    assert (timed.setup_ms, timed.wall_ms) == (100e3, 1e3)


@pytest.mark.parametrize("workload", [made_up.SD15, made_up.SDXL, results.Workload("sd15", 64, 64, 4)])
def test_the_soak_has_forty_sizes_and_five_loras_in_each_half(workload):
    requests = traffic.soak(workload, 200)
    halves = requests[:100], requests[100:]
    first, second = ({(request.height, request.width) for request in half} for half in halves)
    assert (len(requests), len(first), first) == (200, 40, second)
    assert [len({request.lora for request in half}) for half in halves] == [5, 5]
    switches = [(old, new) for old, new in pairwise(requests) if old.lora != new.lora]
    assert switches and all((old.height, old.width) == (new.height, new.width) for old, new in switches)


def test_stock_has_torchs_default_for_dynamic_shapes_and_only_sd15(monkeypatch):
    def dynamic_of(name):
        cases = plan.cases_of(suite.settings_of(name, {"variants": ["torch-compile"]}), "cuda")
        given = set()
        monkeypatch.setattr(torch, "compile", lambda function, mode, dynamic: given.add(dynamic))
        pipe = session_of(workload_of({"model": "sd15"}, "cpu"), VARIANTS["eager"]).model
        recipes.with_torch_compile(pipe, **cases[0].variant.options)
        return [case.workload.model for case in cases], given

    assert dynamic_of("serving") == (["sd15"], {None})
    assert dynamic_of("quick") == (["sd15"], {False})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--kind bursty", "steady, serving"),
        ("--suite serving --requests 30", "a multiple of 20"),
        ("--quick --requests 20", "--kind serving"),
        ("--suite serving --models cifar10", "valid models: sd15, sd21, controlnet, sdxl"),
    ],
)
def test_bad_input_is_named(bench, words, message):
    code, _, error = bench(*words.split())
    assert code == 2 and message in error
