"""Whole runs with real worker processes. All but the first have workers that import no torch."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from compilefast.bench import link, results
from compilefast.bench.running import process
from compilefast.bench.running.ledger import Ledger
from compilefast.bench.variants import Variant
from tests.bench.made_up import SD15

ROOT = Path(__file__).parents[3]
LIGHT = "tests.bench.light_worker"
TINY = [
    "--device",
    "cpu",
    "--models",
    "sd15",
    "--steps",
    "2",
    "--rounds",
    "3",
    "--jobs",
    "2",
    "-o",
    "run.json",
]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.syspath_prepend(ROOT)


@pytest.fixture
def acting(monkeypatch):
    """The flags for light workers with these variants."""
    monkeypatch.setattr(process, "MODULE", LIGHT)

    def flags(*names):
        Path("acts.toml").write_text(
            "".join(f'[define."{name}"]\nfunction = "os:getcwd"\n' for name in names)
        )
        return [*TINY, "--suite", "acts.toml"]

    return flags


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_real_workers_measure_and_profile_a_pipeline(bench):
    code, output, log = bench(*TINY, "--variants", "eager", "xformers", "--profile")
    run = results.read("run.json")
    eager, xformers = run.rows
    assert (code, eager.status, len(eager.samples), eager.denoiser_calls) == (0, "ok", 3, 2)
    assert (xformers.status, xformers.cause) == ("skipped", "xformers needs a CUDA device")
    assert "No GPU" in log and "random weights" in output
    assert "Top kernels" in output and "aten::" in output
    assert json.loads(Path("run-1-sd15-eager.trace.json").read_text())["traceEvents"]
    assert {"torch", "diffusers"} <= set(run.environment.versions)


@pytest.mark.slow
def test_failures_become_rows_and_the_rest_is_measured(bench, acting):
    code, _, _ = bench(*acting("works", "crashes", "runs out of memory once"), "--caches", "cold")
    works, crashed, retried = results.read("run.json").rows
    assert (code, works.status, len(works.samples), list(works.first_image_s)) == (1, "ok", 3, ["cold"])
    assert (crashed.status, crashed.cause) == ("crashed", "the worker ended with signal SIGABRT during start")
    assert (retried.status, retried.group) == ("ok", works.group + 1)
    assert "timed alone" in retried.notes[0]


@pytest.mark.slow
def test_rounds_interleave_and_an_interrupted_run_resumes(bench, acting, monkeypatch):
    order, add_sample = [], Ledger.add_sample

    def interrupting(ledger, job, answer):
        add_sample(ledger, job, answer)
        order.append(job.variant.name == "eager")
        if len(order) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Ledger, "add_sample", interrupting)
    words = [*acting("notes its cache"), "--variants", "eager", "notes its cache"]
    assert bench(*words)[0] == 130
    own, eager = reversed(results.read("run.json").rows)
    assert order == [True, False, False, True, True]
    assert (eager.status, own.status, len(own.samples)) == ("ok", "pending", 2)
    assert Path("caches").read_text().split() == ["False", "True"]
    assert set(own.first_image_s) == {"cold", "warm"}

    assert "unfinished run" in bench(*words)[2]
    assert bench(*words, "--resume")[0] == 0
    run = results.read("run.json")
    assert (run.rows[0], run.rows[1].samples[:2], len(run.rows[1].samples)) == (eager, own.samples, 3)
    assert Path("caches").read_text().split() == ["False", "True", "True"]
    assert not Ledger(run, Path()).folder.exists()


@pytest.mark.slow
def test_torchrun_starts_the_ranks_and_a_failure_of_one_ends_all(monkeypatch):
    monkeypatch.setattr(process, "MODULE", LIGHT)
    worker = process.Worker(Path("log"), {}, 100, ranks=2)
    try:
        assert worker.call("load", workload=SD15, variant=Variant("fails on rank 1", "")) == ("ok", None)
        assert worker.call("measure")[1]["finite"]
        assert worker.call("start") == ("crashed", "rank 1: ValueError: no luck")
    finally:
        process.stop([worker])
    assert is_gone(int(Path("rank 0 of 2").read_text()))


def test_a_paused_worker_and_its_children_stand_still_and_go_on(monkeypatch):
    def are_stopped():
        return {psutil.Process(int(pid)).status() == "stopped" for pid in Path("pids").read_text().split()}

    monkeypatch.setattr(process, "MODULE", LIGHT)
    worker = process.Worker(Path("log"), {}, 100)
    try:
        worker.call("load", workload=None, variant=Variant("hangs", ""))
        worker.ask("start")
        wait_until(Path("pids").exists, 60)
        with process.paused([worker]):
            wait_until(lambda: are_stopped() == {True}, 10)
        wait_until(lambda: are_stopped() == {False}, 10)
    finally:
        process.stop([worker])
    ((since, until),) = worker.pauses
    assert process.running_s(worker, since - 3, until + 4) == pytest.approx(7)


def test_a_caller_without_the_key_gets_no_command(monkeypatch):
    monkeypatch.setattr(process, "MODULE", LIGHT)
    worker = process.Worker(Path("log"), {link.KEY_VARIABLE: "another"}, 100)
    try:
        assert worker.call("load", workload=SD15, variant=Variant("works", ""))[0] == "crashed"
    finally:
        process.stop([worker])
    assert "AuthenticationError" in Path("log").read_text()


def test_a_killed_runner_leaves_no_process_behind():
    script = (
        "import pathlib; from compilefast.bench.running import process;"
        "from compilefast.bench import variants;"
        f"process.MODULE = {LIGHT!r}; worker = process.Worker(pathlib.Path('log'), {{}}, 100);"
        "worker.call('load', workload=None, variant=variants.Variant('hangs', '')); worker.call('start')"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT)}
    ) as runner:
        try:
            wait_until(Path("pids").exists, 60)
            left = psutil.Process(runner.pid).children(recursive=True)
        finally:
            runner.kill()
    assert set(map(int, Path("pids").read_text().split())) <= {each.pid for each in left}

    wait_until(lambda: all(is_gone(each.pid) for each in left), 20)


def test_a_worker_that_takes_too_long_times_out_and_is_no_regression(bench, acting):
    code, _, log = bench(*acting("works"), "--timeout", "0.001", "--jobs", "1")
    assert (code, results.read("run.json").rows[0].status) == (2, "cannot run")
    assert "load took over 0.001 s; --timeout sets that limit" in log
