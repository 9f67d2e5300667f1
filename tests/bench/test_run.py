"""Whole runs, with real worker processes. Each of those costs seconds, so every test shows several things."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from compilefast.bench import results
from compilefast.bench.running.ledger import Ledger
from compilefast.bench.running.process import Worker, stop
from compilefast.bench.variants import VARIANTS
from tests.bench import made_up

OWN = "tests.bench.own_variants:"
TINY = ["--device", "cpu", "--models", "sd15", "--steps", "2", "--rounds", "3", "--jobs", "2"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    for name in ("VARIANT_SCRATCH", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_failures_become_rows_and_the_rest_is_measured(bench, tmp_path):
    file = tmp_path / "run.json"
    variants = ["fused", "xformers", f"{OWN}crashes", f"{OWN}out_of_memory_once"]
    code, output, log = bench(*TINY, "--variants", *variants, "--caches", "cold", "--profile", "-o", file)
    run = results.read(file)
    fused, xformers, crashed, retried = run.rows
    assert code == 1
    assert (fused.status, len(fused.samples), list(fused.first_image_s)) == ("ok", 3, ["cold"])
    assert (xformers.status, xformers.cause) == ("skipped", "xformers needs a CUDA device")
    assert (crashed.status, crashed.cause) == ("crashed", "the worker ended with signal SIGABRT during start")
    assert (retried.status, retried.group) == ("ok", fused.group + 1)
    assert "timed alone" in retried.notes[0]
    assert "No GPU" in log
    assert "random weights" in output
    assert "Top kernels" in output and "aten::" in output
    assert json.loads((tmp_path / "run-1-sd15-fused.trace.json").read_text())["traceEvents"]
    assert run.command.endswith("-o run.json")
    assert {"torch", "diffusers"} <= set(run.environment.versions)


def test_rounds_interleave_and_an_interrupted_run_resumes(bench, tmp_path, monkeypatch):
    file, order, add_sample = tmp_path / "run.json", [], Ledger.add_sample

    def interrupting(ledger, row, answer):
        add_sample(ledger, row, answer)
        order.append(row.variant == "eager")
        if len(order) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Ledger, "add_sample", interrupting)
    words = [*TINY, "--variants", "eager", f"{OWN}writes_down_its_cache", "-o", file]
    assert bench(*words)[0] == 130
    assert order == [True, False, False, True, True]
    eager, own = results.read(file).rows
    assert (eager.status, own.status, len(own.samples)) == ("ok", "pending", 2)
    assert (tmp_path / "caches").read_text().split() == ["False", "True"]
    assert set(own.first_image_s) == {"cold", "warm"}

    assert "unfinished run" in bench(*words)[2]
    assert "rounds 3" in bench(*words, "--resume", "--rounds", "4")[2]
    assert bench(*words, "--resume", "--stop-after", "1e-9")[0] == 3
    assert bench(*words, "--resume")[0] == 0
    resumed = results.read(file).rows
    assert resumed[1].samples[:2] == own.samples
    assert [sample.seed for sample in resumed[1].samples] == [1, 2, 3]
    assert resumed[0] == eager
    assert (tmp_path / "caches").read_text().split() == ["False", "True", "True"]
    assert not list(tmp_path.glob("compilefast-bench-*"))


def test_a_killed_run_leaves_no_process_behind(tmp_path):
    words = [*TINY, "--variants", f"{OWN}hangs_with_a_child", "-o", str(tmp_path / "run.json")]
    with subprocess.Popen(
        [sys.executable, "-m", "compilefast.bench", *words], cwd=Path(__file__).parents[2]
    ) as run:
        try:
            wait_until((tmp_path / "pids").exists, 110)
            left = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.kill()
    assert set(map(int, (tmp_path / "pids").read_text().split())) <= {process.pid for process in left}

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, left)), 20)
    assert results.read(tmp_path / "run.json").rows[0].status == "pending"


def test_a_worker_that_takes_too_long_times_out(tmp_path):
    worker = Worker(tmp_path / "log", {}, timeout_s=0.01)
    try:
        reply = worker.call(
            "load", workload=made_up.SD15, variant=VARIANTS["eager"], device="cpu", prompts=[]
        )
    finally:
        stop([worker])
    assert reply == ("timed out", "load took over 0.01 s; --timeout sets that limit")


def test_another_file_is_never_overwritten(bench, tmp_path):
    (tmp_path / "notes.json").write_text("[1, 2]")
    assert bench("--quick", "-o", tmp_path / "notes.json")[0] == 2
    assert (tmp_path / "notes.json").read_text() == "[1, 2]"
