"""All that release 0.1.0 offered keeps working. Its files are trimmed copies, and it wrote the CSVs."""

import json
import pkgutil
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest

from compilefast.bench import load, results
from compilefast.bench.reading import plots

FOLDER = Path(__file__).parent / "release_0_1_0"
NAMES = ["steady", "serving", "trained"]


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], item) for key, item in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("name", NAMES)
def test_a_result_file_opens_whole_and_gives_the_same_figures(name):
    file, expected = FOLDER / f"{name}.json", pd.read_csv(FOLDER / f"{name}.csv").dropna(axis=1, how="all")
    run = results.read(file)
    assert contains(asdict(run), json.loads(file.read_text()))
    pd.testing.assert_frame_equal(load(file)[expected.columns], expected, check_dtype=False, rtol=1e-12)
    assert len(load(file, samples=True)) == 3 * len(run.rows)
    assert all(callable(pkgutil.resolve_name(row.definition["function"])) for row in run.rows)


@pytest.mark.parametrize(
    "words",
    [
        "report {0} --bars",
        "report {0} --format csv",
        "report {0} --format html",
        "compare {0} {0} --threshold 5",
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_the_reading_commands_take_it(bench, name, words):
    code, output, _ = bench(*(word.format(FOLDER / f"{name}.json") for word in words.split()))
    assert code == 0 and "fused" in output


def test_the_documented_plot_is_there():
    assert len(plots.latency(load(FOLDER / "serving.json", requests=True)).axes[0].lines) == 2


def test_its_name_for_a_disturbed_row_is_understood(tmp_path):
    (tmp_path / "run.json").write_text((FOLDER / "trained.json").read_text().replace('"ok"', '"spoiled"'))
    (row,) = results.read(tmp_path / "run.json").rows
    assert (row.status, row.failed) == ("disturbed", True)


@pytest.mark.parametrize(("name", "rows"), [("headline", 29), ("noise", 2), ("serving", 4), ("targets", 10)])
def test_its_suites_plan_the_same_rows(bench, machine, name, rows):
    assert bench("--suite", FOLDER / f"{name}.toml", "--stop-after", 1, "-o", "a.json")[0] == 3
    assert len(results.read("a.json").rows) == rows


def test_its_flags_are_taken(bench, machine):
    Path("prompts.txt").write_text("a fox")
    flags = (
        "run --models sd15 --variants eager --kind steady --size 64x72 --steps 2 --batch 2 --dtype bf16 "
        "--scheduler ddim --weights-note mine --prompts prompts.txt --rounds 2 --caches cold --output a.json "
        "--resume --retry-failed --device cuda --jobs 2 --memory 20 --timeout 60 --stop-after 999 "
        "--tiny --no-tiny"
    )
    assert bench(*flags.split())[0] == 0
    assert results.read("a.json").rows[0].workload == results.Workload("sd15", 64, 72, 2, 2, "bf16", "ddim")


def test_its_unfinished_file_is_resumed_with_its_own_prompts_only(bench, machine):
    document = json.loads((FOLDER / "steady.json").read_text()) | {"environment": asdict(machine.card)}
    document["rows"][2].update(status="pending", samples=document["rows"][2]["samples"][:1])
    Path("a.json").write_text(json.dumps(document))
    Path("other.txt").write_text("a fox")
    words = ["--models", "sd15", "--variants", "fused", "--rounds", "3", "--resume", "-o", "a.json"]
    assert "other prompts" in bench(*words, "--prompts", "other.txt")[2]
    assert bench(*words)[0] == 0
    rows = results.read("a.json").rows
    assert [len(row.samples) for row in rows] == [3] * 4 and contains(asdict(rows[0]), document["rows"][0])
