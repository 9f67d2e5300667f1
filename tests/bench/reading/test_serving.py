"""What reads a serving file, on chosen figures."""

import json
from dataclasses import replace

import pytest

from compilefast.bench import load, traffic
from compilefast.bench.project import publish
from compilefast.bench.reading import plots
from compilefast.bench.results import Checked, Errors, Serving, Timed
from tests.bench.made_up import SD15, row, saved

WORKLOAD = replace(SD15, kind="serving")


def serving_row(variant="fused", size_ms=700, lora_wall_ms=303, peak=1020, **fields):
    """A warm image takes 300 ms. Memory is 1000 half way, and back there after a peak."""
    extra = {"seen": 0, "first image": 9000, "new size": size_ms, "LoRA": 1200, "scale": 2500}

    def timed(requests):
        return [Timed(request, 300.0 + extra[request.change], setup_ms=5000.0) for request in requests]

    reserved = [500] * 99 + [1000] * 50 + [peak] + [1000] * 50
    soak = [
        Checked(request, held, {"image": Errors(1e-3, 1e-3, 1e-3)})
        for request, held in zip(traffic.endurance(WORKLOAD, 200), reserved, strict=True)
    ]
    stream, changes = timed(traffic.stream(WORKLOAD)), timed(traffic.changes(WORKLOAD))
    serving = Serving(200, stream, changes, row(variant, lora_wall_ms).samples, soak)
    return row(variant, 300, WORKLOAD, serving=serving, **fields)


def test_each_target_is_shown_with_its_figure(bench, tmp_path):
    file = saved(tmp_path / "run.json", serving_row())
    targets = bench("report", file, "--targets", "--format", "markdown")[1]
    targets, own_aims = targets.split("\n**Speed targets")
    assert "| at most +0.40 s | +1.20 s (missed) |" in own_aims
    figures = [line.split(" | ")[-1].strip("\\ |") for line in targets.splitlines() if "| at " in line]
    assert figures == ["+0.70 s", "+1.20 s", "+2.50 s (missed)", "0.990x", "0", "+2.0%", "0"]
    assert "200 requests over 40 sizes and 5 LoRAs" in targets
    assert targets in bench("report", file, "--format", "markdown")[1]
    assert load(file)["new_lora_s"].item() == pytest.approx(1.2)


def test_a_failed_or_unfinished_row_meets_no_target_of_time(bench, tmp_path):
    pending = row("other", [], WORKLOAD, status="pending", serving=Serving(200))
    file = saved(tmp_path / "run.json", serving_row(status="inaccurate", cause="wrong"), pending)
    output = bench("report", file, "--format", "markdown")[1]
    assert output.count("| not measured | not measured |") == 4
    assert "sd15, fused: inaccurate: wrong" in output


@pytest.mark.slow
def test_latencies_reach_the_frame_and_the_plot_and_names_stay_text(bench, tmp_path):
    name = r"_<b>$\mine$|"
    file = saved(tmp_path / "run.json", serving_row(), serving_row(name, size_ms=150_000))
    frame = load(file, requests=True)
    stream = frame[(frame["variant"] == name) & (frame["part"] == "stream")]
    assert stream[["height", "width", "wall_ms"]].values.tolist()[:2] == [
        [512, 512, 9300],
        [576, 448, 150_300],
    ]
    (axes,) = plots.latency(frame).axes
    assert list(axes.lines[1].get_ydata()) == list(stream["wall_ms"] / 1000)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["fused", name]
    code, page, _ = bench("report", file, "--format", "html", "--plots", tmp_path)
    assert code == 0 and "<b>" not in page and (tmp_path / "run-latency.png").exists()
    with pytest.raises(ValueError, match="one of them"):
        load(file, samples=True, requests=True)


@pytest.mark.parametrize(
    ("change", "code", "text"),
    [
        ({"size_ms": 1900}, 0, "| fused | same |"),
        ({"size_ms": 2100}, 1, "went from +0.70 s to +2.10 s (missed)"),
        ({"peak": 1060}, 1, "| fused | worse |"),
        ({"lora_wall_ms": 400}, 1, "| fused with a LoRA | slower |"),
        ({"status": "inaccurate"}, 1, "| fused | failed |"),
    ],
)
def test_compare_judges_the_lora_rounds_and_the_targets(bench, tmp_path, change, code, text):
    base, new = saved(tmp_path / "a.json", serving_row()), saved(tmp_path / "b.json", serving_row(**change))
    exit_code, output, _ = bench("compare", base, new, "--format", "markdown")
    assert exit_code == code and text in output


def test_a_file_from_before_serving_shows_nothing_of_it(bench, tmp_path):
    old, new = tmp_path / "old.json", saved(tmp_path / "new.json", serving_row())
    saved(old, row("fused", 100))
    document = json.loads(old.read_text())
    del document["rows"][0]["serving"]
    old.write_text(json.dumps(document))
    for words in ([], ["--targets"], ["--format", "csv"]):
        code, output, _ = bench("report", old, *words)
        assert code == 0 and "serving" not in output.lower() and "soak" not in output
    assert load(old, requests=True).empty
    code, output, _ = bench("compare", old, new)
    assert code == 2 and "missing" in output and "slower" not in output


def test_publishing_gives_the_targets_and_the_latency_plot(bench, tmp_path):
    (tmp_path / "README.md").write_text("\n".join(publish.markers("headline")))
    saved(tmp_path / "results" / "h100.json", row("fused", 250))
    saved(tmp_path / "results" / "h100-serving.json", serving_row())
    assert bench("publish", "--root", tmp_path)[0] == 0
    page = (tmp_path / "docs" / "results.md").read_text()
    assert "Serving targets" in page and "results/h100-serving-latency.png" in page
    assert (tmp_path / "results" / "h100-serving-latency.png").exists()
