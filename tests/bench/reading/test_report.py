import csv
import html
import io
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import PIL.Image
import pytest
from markdown_it import MarkdownIt

from compilefast.bench import load
from compilefast.bench.project.targets import general_table
from compilefast.bench.reading import overview, plots
from compilefast.bench.results import Errors
from tests.bench.made_up import SD15, SDXL, row, run, saved

AWKWARD = "=1+1 | <b>&amp; [red]*x*[/red] `y` _z_ $\\a$ ![i](j)"


@pytest.fixture
def file(tmp_path):
    return saved(
        tmp_path / "run.json",
        row("eager", 1000),
        row("torch-compile", 500, first_image_s={"cold": 101.9, "warm": 30.0}),
        row("fused", 250, denoise_flops=10**14),
        row("slow", 2000),
        row("wrong", 10, status="inaccurate", cause="too far off"),
    )


def test_figures_follow_from_the_samples(file):
    frame = load(file).set_index("variant")
    expected = {
        "it_per_s": 250,
        "wall_ms": 250,
        "text_ms": 12.5,
        "vae_ms": 25,
        "other_ms": 12.5,
        "tflop_per_s": 500,
        "speedup_over_eager": 4,
        "speedup_over_stock": 2,
        "peak_memory_gib": 4,
    }
    fused = frame.loc["fused"]
    assert fused[list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)
    assert 1.99 < fused.speedup_over_stock_low < 2 < fused.speedup_over_stock_high < 2.01
    assert frame.images_to_pay_off["torch-compile"] == 201
    assert frame.images_to_pay_off["slow"] == math.inf
    assert len(load(file, samples=True)) == 25


def test_a_failed_row_shows_its_cause_and_no_speed(file, bench):
    wrong = load(file).set_index("variant").loc["wrong"]
    assert wrong[["it_per_s", "wall_ms", "speedup_over_eager", "speedup_over_stock"]].isna().all()
    output = bench("report", file, "--format", "markdown")[1]
    assert "| wrong | inaccurate | - | - | - | - |" in output
    assert "too far off" in output


def test_any_file_gets_the_headline_table(file, bench, tmp_path):
    output = bench("report", file, "--format", "markdown")[1]
    assert output.startswith("**Denoising it/s on Some GPU: fp16, batch 1, euler, random weights, 5 rounds**")
    assert "| 250.0 | 31.2 | - | 2.00x (2.00 to 2.00) | 102 s / 2 s | 4.0 / 4.0 |" in output.replace(
        "31.3", "31.2"
    )
    own = saved(tmp_path / "own.json", row("eager", 1000), row("mine", 250, peak_memory_bytes=2**30))
    output = bench("report", own, "--format", "markdown")[1]
    assert (
        "| mine over eager, whole image (95%) | first image, eager / mine | peak GiB, eager / mine |"
        in output
    )
    assert "| 4.00x (3.99 to 4.01) | 2 s / 2 s | 4.0 / 1.0 |" in output


def test_several_files_give_their_history_by_date(bench, tmp_path):
    files = [
        saved(tmp_path / f"{day}.json", row("fused", ms), started=f"2026-01-0{day}", gpu=gpu)
        for day, ms, gpu in ((3, 110, "H100"), (1, 100, "H100"), (2, 300, "A100"))
    ]
    lines = bench("report", *files, "--format", "markdown")[1].splitlines()
    cells = [line.replace("\\", "").split(" | ") for line in lines if line.startswith("| fused")]
    assert [(line[1], *line[5:7]) for line in cells] == [
        ("1.json", "100.0", "-"),
        ("2.json", "300.0", "-"),
        ("3.json", "110.0", "+10.0%"),
    ]
    records = csv.DictReader(io.StringIO(bench("report", *files, "--format", "csv")[1]))
    assert [(record["file"], record["hardware"]) for record in records][::2] == [
        ("3.json", "H100"),
        ("2.json", "A100"),
    ]


def test_a_history_names_the_commit_at_which_a_row_was_measured_again(bench, file, tmp_path):
    redone = saved(tmp_path / "redone.json", row("fused", 100, notes=["measured at commit abcdef012345"]))
    assert "| fused | redone.json | abcdef0 |" in bench("report", file, redone, "--format", "markdown")[1]


def test_csv_has_its_promised_columns(file, bench):
    first = next(csv.DictReader(io.StringIO(bench("report", file, "--format", "csv")[1])))
    assert (first["model"], first["variant"], first["weights"]) == ("sd15", "eager", "random")
    assert [float(first[name]) for name in ("it_per_s", "wall_ms", "first_image_s")] == pytest.approx(
        [62.5, 1000, 2]
    )


def test_users_text_stays_text(tmp_path, bench):
    file = saved(tmp_path / "run.json", row(AWKWARD, 100, weights_note=AWKWARD, cause=f"two\nlines{AWKWARD}"))
    output = {
        name: bench("report", file, "--format", name)[1] for name in ("table", "markdown", "html", "csv")
    }
    assert f"\n{AWKWARD} " in output["table"]
    rendered = MarkdownIt().enable("table").render(output["markdown"])
    for page in (rendered, output["html"]):
        assert f">{html.escape(AWKWARD)}</td>" in page
        assert not any(tag in page for tag in ("<b>", "<em>", "<code>", "<img"))
    (record,) = csv.DictReader(io.StringIO(output["csv"]))
    assert record["variant"] == record["weights_note"] == f"'{AWKWARD}"
    assert bench("report", file, "--plots", tmp_path)[0] == 0


@pytest.mark.slow
def test_reading_needs_no_torch(file, tmp_path):
    script = (
        "import sys; from compilefast.bench.cli import main; file, folder = sys.argv[1:];"
        "codes = [main(['report', file, '--plots', folder]), main(['compare', file, file]), main(['list'])];"
        "assert codes == [0, 1, 0], codes; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, file, tmp_path], check=True, cwd=Path(__file__).parents[3])
    assert [PIL.Image.open(path).format for path in tmp_path.glob("run-*.png")] == ["PNG"] * 3


def test_a_workloads_size_is_named_once(tmp_path):
    rows = [row("fused", 100, workload) for workload in (SD15, replace(SD15, batch=4), SDXL)]
    expected = [
        "sd15 (512x512, 50 steps, batch 1, fp16, euler, random weights)",
        "sd15 (512x512, 50 steps, batch 4, fp16, euler, random weights)",
        "sdxl, 1024x1024, 30 steps",
    ]
    assert [line[0] for line in overview.headline_table(run(*rows)).rows] == expected
    figure = plots.speed(load(saved(tmp_path / "run.json", *rows)))
    assert [axes.get_title().replace("\n", " ") for axes in figure.axes] == expected


def test_targets_are_met_or_missed():
    fused = row(
        "fused",
        480,
        first_image_s={"cold": 20.0, "warm": 9.0},
        peak_memory_bytes=5 * 2**30,
        accuracy={"unet": Errors(1e-3, 1e-3, 0.0), "decode": Errors(3e-3, 2e-3, 0.0)},
        fallbacks={"a hook": 3},
    )
    table = general_table(run(row("eager", 1000), row("torch-compile", 500), fused))
    assert [line[2] for line in table.rows] == [
        "1.04x (missed)",
        "1.04x (missed)",
        "not measured",
        "20.0 s",
        "9.0 s (missed)",
        "1.50x",
        "1.25x",
        "3 (missed)",
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: run.update(format_version=2), "format_version is 2"),
        (lambda run: run.pop("rows"), "missing required field `rows`"),
        (lambda run: run["rows"].append(run["rows"][0]), "2 rows for eager"),
        (lambda run: run["rows"][0].update(samples=[]), "no samples"),
        (lambda run: run["rows"][0]["samples"][1].update(wall_ms="fast"), "rows[0].samples[1].wall_ms"),
        (lambda run: run["rows"][0]["samples"][1].update(wall_ms=math.nan), "samples[1].wall_ms"),
        (lambda run: run["rows"][0]["samples"][1].update(wall_ms=0), "samples[1].wall_ms"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(file, bench, damage, message):
    document = json.loads(Path(file).read_text())
    damage(document)
    Path(file).write_text(json.dumps(document))
    code, _, errors = bench("report", file)
    assert code == 2
    assert message in errors


def test_the_least_of_format_1_stays_readable_and_unknown_keys_do_no_harm(tmp_path):
    workload = {"model": "sd15", "height": 512, "width": 512, "steps": 50, "later": 1}
    sample = {"wall_ms": 500, "denoise_ms": 400, "unet_calls": 50, "later": 1}
    rows = [{"workload": workload, "variant": "fused", "status": "ok", "samples": [sample], "later": {}}]
    document = {"format_version": 1, "environment": {"device": "cpu", "cpu": "any"}, "rows": rows}
    (tmp_path / "old.json").write_text(json.dumps(document))
    assert load(tmp_path / "old.json").it_per_s.item() == pytest.approx(125)
