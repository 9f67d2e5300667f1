"""Whole commands on a made-up H100, whose workers only let time pass."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from compilefast.bench import results
from compilefast.bench.project import publish, targets
from compilefast.bench.reading import overview, render
from compilefast.bench.results import CRASHED, OUT_OF_MEMORY, TIMED_OUT
from compilefast.bench.running import environment, plan
from compilefast.bench.running.ledger import Ledger
from tests.bench.scripted import EAGER_PEAK_BYTES, TIMED_COMMANDS

SERVING = "--suite serving --requests 20 --rounds 2"


@pytest.fixture(autouse=True)
def no_tables(monkeypatch):
    monkeypatch.setattr(render, "as_text", lambda tables: "")


def overlap(one, other):
    return one is not other and one.start < other.end and other.start < one.end


def test_joined_runs_prepare_together_and_are_timed_apart(machine, bench, monkeypatch):
    ledgers = {}
    monkeypatch.setattr(Ledger, "save", lambda ledger: ledgers.setdefault(ledger.path.stem, ledger))
    words = f"--suite headline --rounds 2 -o a.json --and {SERVING} -o b.json --and --suite targets -o c.json"
    assert bench(*words.split())[0] == 0
    runs = [ledger.run for ledger in ledgers.values()]
    assert [(run.suite, run.rounds, len(run.rows)) for run in runs] == [
        ("headline", 2, 35),
        ("serving", 2, 4),
        ("targets", 3, 10),
    ]
    for run in runs:
        assert {(row.status, len(row.samples)) for row in run.rows} == {("ok", run.rounds)}
        assert len({(row.workload, row.group) for row in run.rows}) == len({row.workload for row in run.rows})

    history = machine.history
    timed = [command for command in history if command.name in TIMED_COMMANDS]
    assert not any(overlap(one, other) for one in timed for other in history)
    profiled = [command for command in history if command.name == "breakdown"]
    assert len(profiled) == sum(bool(row.breakdown) for run in runs for row in run.rows) == 18
    assert not any(
        one.workload == other.workload and one.end > other.start for one in timed for other in profiled
    )


@pytest.mark.parametrize("alone", [True, False])
def test_a_first_image_can_have_the_machine_to_itself(machine, bench, alone):
    words = f"--suite startup --{'' if alone else 'no-'}start-alone -o a.json --and --suite noise -o b.json"
    assert bench(*words.split())[0] == 0
    starts = [each for each in machine.history if each.name == "start" and each.workload.model != "sd15"]
    assert len(starts) == 6
    assert any(overlap(one, other) for one in starts for other in machine.history) != alone
    run = results.read("a.json")
    judged = [line for table in targets.speed_tables(run) for line in table.rows if "alone" in line[1]]
    assert len(judged) == sum(not row.prepared_beside for row in run.rows)
    assert (len(judged) == 4) == alone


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
    assert fused.notes == ["its breakdown failed: no CUPTI"]
    assert fp8.breakdown.gemm_tflop_per_s == 700
    assert fp8.notes == ["no layer of this model ran in FP8"]


def test_a_reference_that_crashes_stops_only_its_rows_and_is_no_regression(machine, bench):
    machine.failures["fp32_endurance.log", "fp32_endurance"] = CRASHED, "a bug"
    assert bench(*SERVING.split(), "--models", "sd15", "-o", "a.json")[0] == 2
    rows = results.read("a.json").rows
    assert [(row.status, row.cause) for row in rows] == [
        ("ok", ""),
        ("ok", ""),
        ("cannot run", "before any variant was applied, sd15 serving (fp32 endurance): crashed: a bug"),
    ]


@pytest.mark.parametrize(
    ("failing", "compiles"),
    [
        ((".endurance.log", "endurance"), 1),
        (("fused.timed.log", "start"), 1),
        (("reference.log", "reference"), 2),
    ],
)
def test_a_second_try_gets_past_a_job_that_started_early(machine, bench, failing, compiles):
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


def test_a_long_compile_stands_still_while_others_are_timed_and_that_time_does_not_count(machine, bench):
    machine.is_all_cold = True
    assert bench("--suite", "transformers", "-o", "a.json")[0] == 0
    (row,) = (
        r for r in results.read("a.json").rows if (r.workload.model, r.variant) == ("wan", "torch-compile")
    )
    assert row.first_image_s["cold"] == pytest.approx(150)
    (start,) = (c for c in machine.history if "wan-torch-compile" in c.log and c.name == "start")
    pauses = [(since, until) for log, since, until in machine.pauses if log == start.log]
    beside = [command for command in machine.history if command.name == "measure" and overlap(command, start)]
    assert beside and all(any(a <= each.start and each.end <= b for a, b in pauses) for each in beside)


def test_serving_without_an_endurance_test_still_changes_the_lora(machine, bench):
    assert bench("--suite", "serving-transformers", "-o", "a.json")[0] == 0
    names = [command.name for command in machine.history]
    assert names.count("changes") == 5  # PixArt takes no LoRA
    assert not any(name.endswith("endurance") for name in names)


def test_stocks_serving_compiles_overlap_the_endurance_tests(machine, bench):
    assert bench(*SERVING.split())[0] == 0
    (second_size,) = (command for command in machine.history if command.name == "open_stream")
    assert any(overlap(second_size, other) for other in machine.history if other.name == "endurance")


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "jobs"), [(0.5, 12), (20, 12), (300, 12), (700, 1)])
def test_no_worker_starts_after_the_limit_and_the_run_can_be_resumed(machine, bench, limit, jobs):
    words = ["--suite", "headline", "--models", "sd21,sdxl,sdxl-refiner", "--jobs", jobs, "--rounds", 2]
    assert bench(*words, "-o", "a.json", "--stop-after", limit)[0] == 3
    starts = [each.start for each in machine.history if each.name in ("load", "build")]
    assert max(starts) <= limit
    assert limit > 1 or {each.name for each in machine.history} == {"load"}
    assert bench(*words, "-o", "a.json", "--resume")[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompts other.txt", "where the file has 'a lighthouse at dusk', this run has 'a fox'"),
        ("--rounds 4", "rounds 3, and this run 4"),
        ("--caches cold", "caches shared, and this run cold"),
        ("--lossy fused", "fused with lossy False, and this run True"),
        ("--memory-limit 2", "memory_limit None, and this run 2.0"),
    ],
)
def test_a_run_is_not_resumed_under_other_conditions(machine, bench, flags, message):
    Path("other.txt").write_text("a fox")
    assert bench("--quick", "-o", "a.json", "--stop-after", 1)[0] == 3
    before = Path("a.json").read_text()
    code, _, errors = bench("--quick", "-o", "a.json", "--resume", *flags.split())
    assert code == 2 and message in errors
    assert Path("a.json").read_text() == before


def caps_of(machine):
    builds = [each for each in machine.history if each.name == "build" and "timed" in each.log]
    return {
        each.log.split("-", 1)[1].removesuffix(".timed.log"): each.arguments["memory_cap"] for each in builds
    }


def test_a_memory_limit_is_a_variants_a_models_or_the_runs_and_spares_eager(machine, bench):
    Path("mine.toml").write_text(
        'models = ["sd15", { model = "sd21", memory_limit = 2 }]\nvariants = "eager, fused, tight"\n'
        "rounds = 2\n[define.tight]\nmemory_limit = 1.25"
    )
    assert bench("--suite", "mine.toml")[0] == 0
    caps = {name: cap / EAGER_PEAK_BYTES for name, cap in caps_of(machine).items() if cap}
    assert caps == {"sd15-tight": 1.25, "sd21-fused": 2, "sd21-tight": 1.25}
    assert bench("--quick", "--memory-limit", "1.5")[0] == 0
    assert (caps_of(machine)["sd15-eager"], caps_of(machine)["sd15-fused"]) == (None, 1.5 * EAGER_PEAK_BYTES)


def test_the_memory_suite_is_published_with_each_cap_and_failure(machine, bench):
    machine.failures["3-sd15-fused-capped.timed.log", "start"] = OUT_OF_MEMORY, "CUDA out of memory"
    assert bench("--suite", "memory", "-o", "results/h100-memory.json")[0] == 1
    assert len(results.read("results/h100-memory.json").rows) == 24
    assert "breakdown" not in {each.name for each in machine.history}
    shutil.copy("results/h100-memory.json", "results/h100.json")
    Path("README.md").write_text("".join(publish.markers("headline")))
    page = publish.pages(Path())[Path("docs/results.md")]
    assert "| sd15 | 4.00, 11.1 it/s | 4.00 (1.00x), 11.1 it/s | out of memory |" in page
    assert "sd15, fused-capped: it needs more than its cap of 4.40 GiB" in page
    assert "sdxl batch 4, fused-capped: its memory was capped at 4.40 GiB, 1.1x eager's" in page


def test_a_new_release_redoes_one_variant_and_the_headline_says_so(machine, bench):
    libraries = {"compilefast": "0.1.0", "torch": "2.11.0", "xformers": "0.0.35"}
    machine.card = replace(machine.card, commit="aaaaaaa", versions=libraries)
    assert bench("--quick", "-o", "a.json")[0] == 0
    redo = ["--quick", "--variants", "fused", "--redo", "-o", "a.json"]
    machine.card = replace(
        machine.card, commit="bbbbbbb", versions={"compilefast": "0.2.0", "torch": "2.12.0"}
    )
    assert "the file has torch 2.11.0, and this run 2.12.0" in bench(*redo)[2]
    machine.card.versions["torch"] = "2.11.0"
    assert bench(*redo)[0] == 0
    (note,) = overview.headline_table(results.read("a.json")).notes
    assert note.startswith(
        "sd15: timed in separate rounds: eager at commit aaaaaaa; fused at commit bbbbbbb."
    )


@pytest.mark.parametrize(
    ("flags", "skipping"),
    [
        ("--setup model-offload", {"reference"}),
        ("--setup model-offload --memory-limit 1.1", set()),
        ("--setup fp8-casting", set()),
    ],
)
def test_only_a_reference_does_without_offloading(machine, bench, flags, skipping):
    assert bench("--quick", *flags.split())[0] == 0
    builds = (each for each in machine.history if each.name == "build")
    assert {each.log.split(".")[-2] for each in builds if each.arguments["skips_setup"]} == skipping
