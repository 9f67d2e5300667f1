"""Whole commands on a made-up H100, whose workers only let time pass."""

import tempfile
from dataclasses import replace

import pytest

from compilefast.bench import results
from compilefast.bench.reading import render
from compilefast.bench.results import CRASHED, OUT_OF_MEMORY, TIMED_OUT
from compilefast.bench.running import environment, plan
from compilefast.bench.running.ledger import Ledger
from tests.bench.scripted import TIMED_COMMANDS, Machine

SERVING = "--suite serving --requests 20 --rounds 2"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(render, "show", lambda tables: None)
    return Machine().install(monkeypatch)


def overlap(one, other):
    return one is not other and one.start < other.end and other.start < one.end


def test_joined_runs_prepare_together_and_are_timed_apart(machine, bench, monkeypatch):
    ledgers = {}
    monkeypatch.setattr(Ledger, "save", lambda ledger: ledgers.setdefault(ledger.path.stem, ledger))
    words = f"--suite headline --rounds 2 -o a.json --and {SERVING} -o b.json --and --suite targets -o c.json"
    assert bench(*words.split())[0] == 0
    runs = [ledger.run for ledger in ledgers.values()]
    assert [(run.suite, run.rounds, len(run.rows)) for run in runs] == [
        ("headline", 2, 29),
        ("serving", 2, 4),
        ("targets", 3, 10),
    ]
    for run in runs:
        assert {(row.status, len(row.samples)) for row in run.rows} == {("ok", run.rounds)}
        assert len({(row.workload, row.group) for row in run.rows}) == len({row.workload for row in run.rows})

    history = machine.history
    timed = [command for command in history if command.name in TIMED_COMMANDS]
    assert not any(overlap(one, other) for one in timed for other in history)
    (second_size,) = (command for command in history if command.name == "open_stream")
    assert any(overlap(second_size, other) for other in history if "refiner" in other.log)
    profiled = [command for command in history if command.name == "breakdown"]
    assert len(profiled) == sum(bool(row.breakdown) for run in runs for row in run.rows) == 14
    assert not any(
        one.workload == other.workload and one.end > other.start for one in timed for other in profiled
    )


def test_two_runs_of_one_workload_keep_their_own_files_and_resume(machine, bench):
    words = ["--quick", "-o", "a.json", "--and", "--suite", "noise", "--steps", "8", "-o", "b.json"]
    assert bench(*words)[0] == 0
    quick, noise = results.read("a.json"), results.read("b.json")
    assert quick.rows[0].workload == noise.rows[0].workload
    assert [len(row.samples) for row in quick.rows + noise.rows] == [3, 3, 10, 10]
    assert bench("--resume", "--variants", "eager,xformers", *words, "--resume")[0] == 0
    assert results.read("a.json").rows[:2] == quick.rows and results.read("b.json") == noise
    assert results.read("a.json").rows[2].status == "ok"


def test_redo_replaces_only_the_commands_rows_and_says_so(machine, bench, monkeypatch):
    words = ["--variants", "eager,fused", "--rounds", "2", "-o", "a.json"]
    assert bench("--models", "sd15,sd21", *words)[0] == 0
    first = results.read("a.json")
    monkeypatch.setattr(environment, "describe", lambda device: replace(first.environment, commit="abc123"))
    machine.history.clear()
    redo = ["--models", "sd21", *words, "--redo"]
    assert bench(*redo)[0] == 0
    second = results.read("a.json")
    assert {command.workload.model for command in machine.history} == {"sd21"}
    assert second.rows[:2] == first.rows[:2] and second.command == first.command
    for row in second.rows[2:]:
        assert (row.status, len(row.samples), row.notes) == ("ok", 2, ["measured at commit abc123"])
    report = bench("report", "a.json", "--format", "markdown")[1]
    assert " ".join(redo) in report and "at commit abc123, on Some CPU" in report

    machine.history.clear()
    assert bench(*redo, "--resume")[0] == 0
    assert not machine.history and results.read("a.json") == second

    monkeypatch.setattr(plan, "why_unavailable", lambda variant, device: "it is not installed")
    assert "cannot redo eager: it is not installed" in bench(*redo)[2]
    assert results.read("a.json") == second


@pytest.mark.parametrize("status", [CRASHED, TIMED_OUT, OUT_OF_MEMORY])
def test_a_breakdown_that_fails_leaves_its_row_ok(machine, bench, status):
    machine.failures["fused.timed.log", "breakdown"] = status, "no CUPTI"
    assert bench("--models", "sd15", "--variants", "fused,fused-fp8", "-o", "a.json")[0] == 0
    fused, fp8 = results.read("a.json").rows
    assert (fused.status, fused.breakdown) == ("ok", None)
    assert fused.notes == ["the breakdown by kernel failed: no CUPTI"]
    assert fp8.breakdown.gemm_tflop_per_s == 700
    assert fp8.notes == ["no layer of this model ran in FP8"]


def test_a_twin_that_crashes_fails_only_the_rows_with_a_soak(machine, bench):
    machine.failures["fp32-twin.log", "fp32_twin"] = CRASHED, "a bug"
    assert bench(*SERVING.split(), "--models", "sd15", "-o", "a.json")[0] == 1
    rows = results.read("a.json").rows
    assert [(row.status, row.cause) for row in rows] == [
        ("ok", ""),
        ("ok", ""),
        (CRASHED, "the fp32 twin: a bug"),
    ]


@pytest.mark.parametrize(
    ("failing", "compiles"),
    [(("soak.log", "soak"), 1), (("fused.timed.log", "start"), 1), (("reference.log", "reference"), 2)],
)
def test_a_second_try_gets_past_the_job_that_went_ahead(machine, bench, failing, compiles):
    machine.failures[failing] = OUT_OF_MEMORY, "CUDA out of memory"
    assert bench(*SERVING.split(), "--models", "sd15")[0] == 0
    assert not machine.failures
    assert sum(command.name == "open_stream" for command in machine.history) == compiles


def test_a_second_try_waits_for_all_that_can_be_timed(machine, bench):
    machine.failures["sdxl-torch-compile.cold.log", "start"] = OUT_OF_MEMORY, "CUDA out of memory"
    assert bench("--models", "sd15,sdxl", "--variants", "torch-compile", "--rounds", "2")[0] == 0
    steps = [
        (each.workload.model, each.name) for each in machine.history if each.name in ("start", "measure")
    ]
    assert steps[-6:] == [("sd15", "measure")] * 2 + [("sdxl", "start")] * 2 + [("sdxl", "measure")] * 2


@pytest.mark.parametrize("flags", ["--memory 4", "--memory 20", "--memory 40 --caches both", "--jobs 1"])
def test_serving_finishes_on_any_machine_and_compiles_stock_once(machine, bench, flags):
    assert bench(*SERVING.split(), *flags.split())[0] == 0
    assert sum(command.name == "open_stream" for command in machine.history) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--quick --and", "between the flags of two runs"),
        ("--quick -o a.json --and --suite noise -o ./a.json", "a result file of their own"),
        ("--quick --and --suite noise --timeout 3600", "give it before the first --and"),
        ("--quick -o a.json --and --models sd15 sd15", "given twice"),
    ],
)
def test_a_mistake_in_any_run_writes_nothing(machine, bench, tmp_path, words, message):
    code, _, errors = bench(*words.split())
    assert code == 2 and message in errors
    assert not list(tmp_path.iterdir())
