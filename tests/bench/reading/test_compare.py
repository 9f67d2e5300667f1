import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

from compilefast.bench.reading.compare import compare
from compilefast.bench.reading.ratios import outliers, ratio_of
from compilefast.bench.results import Errors
from tests.bench.made_up import SD15, SDXL, row, run, saved

TRIALS = 500


def verdicts_under_noise(slowdown, rounds):
    random = np.random.default_rng(0)

    def noisy(mean):
        return run(row("fused", random.normal(mean, 0.02 * mean, rounds).tolist()))

    return Counter(compare(noisy(100), noisy(100 * slowdown))[0].verdict for _ in range(TRIALS))


@pytest.mark.parametrize("rounds", [5, 10])
def test_a_tenth_slower_is_flagged_under_two_percent_noise(rounds):
    assert verdicts_under_noise(1.10, rounds)["slower"] >= 0.99 * TRIALS


@pytest.mark.parametrize("rounds", [3, 5, 10])
def test_false_alarms_stay_under_five_percent(rounds):
    verdicts = verdicts_under_noise(1.0, rounds)
    assert verdicts["slower"] + verdicts["faster"] < 0.05 * TRIALS
    assert verdicts["same"] > 0


def test_the_interval_is_welchs():
    first, second = [10.0, 11.0, 12.5, 10.2], [5.0, 5.1, 4.9, 5.0, 5.3, 4.7]
    expected = scipy.stats.ttest_ind(np.log(first), np.log(second), equal_var=False).confidence_interval()
    ratio = ratio_of(first, second)
    assert [ratio.low, ratio.high] == pytest.approx(np.exp(expected))


def test_every_verdict_with_rows_in_another_order():
    names = ["faster", "slower", "same", "inconclusive", "failed", "missing"]
    base = run(*(row(name, 100) for name in names))
    new = run(
        row("new", 100),
        row("failed", 50, status="inaccurate"),
        row("inconclusive", [70.0, 100.0, 140.0]),
        row("same", 101),
        row("slower", 110),
        row("faster", 90),
    )
    assert {item.variant: item.verdict for item in compare(base, new)} == {
        name: name for name in [*names, "new"]
    }


def test_another_workload_is_never_compared():
    comparisons = compare(run(row("fused", 100)), run(row("fused", 400, replace(SD15, batch=4))))
    assert [item.verdict for item in comparisons] == ["missing", "new"]


def test_exit_codes(bench, tmp_path):
    base = saved(tmp_path / "base.json", row("fused", 100), row("fused", 900, SDXL))
    slower = saved(tmp_path / "slower.json", row("fused", 900, SDXL), row("fused", 110))
    failed = saved(tmp_path / "failed.json", row("fused", 100, status="inaccurate"))
    assert bench("compare", base, base)[0] == 0
    assert bench("compare", slower, base)[0] == 0
    assert bench("compare", base, slower)[0] == 1
    assert bench("compare", base, slower, "--threshold", 15)[0] == 0
    assert bench("compare", base, failed)[0] == 1
    assert bench("compare", base, tmp_path / "absent.json")[0] == 2


@pytest.mark.parametrize(
    ("base", "new", "verdict"),
    [
        ([100, 103, 300], [129, 130, 132], "slower"),
        ([100, 101, 99, 100, 900], [130, 131, 129, 130, 130], "slower"),
        ([100, 101, 99, 100, 100], [130, 131, 129, 130, 40], "slower"),
        ([100, 101, 99, 100, 100], [100, 101, 99, 100, 900], "same"),
    ],
)
def test_an_outlier_is_named_and_decides_nothing(base, new, verdict):
    (line,) = compare(run(row("fused", base)), run(row("fused", new)))
    assert line.verdict == verdict
    assert [f"round {len(base)} is an outlier" in warning for warning in line.warnings] == [True]


def test_a_small_deviation_is_no_outlier():
    assert outliers([100, 100, 100, 100, 104]) == []


BASE = {"psnr_db": 50.0, "eager_psnr_db": 50.0, "fallbacks": {"a hook": 10}}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"accuracy": {"unet": Errors(1.5e-3, 1e-3, 0.0)}}, "accuracy"),
        ({"accuracy": {}}, "accuracy"),
        ({"psnr_db": 33.0}, "image"),
        ({"fallbacks": {"a hook": 10, "gradients": 1}}, "fallbacks"),
        ({"fallbacks": {"a hook": 500}}, "fallbacks"),
        ({"peak_memory_bytes": 5 * 2**30}, "peak memory"),
        ({"first_image_s": {"cold": 6.0, "warm": 1.0}}, "first image"),
        ({"first_image_s": {"cold": 2.0, "warm": 3.0}}, "first image"),
        ({"status": "skipped"}, "status"),
        ({"accuracy": {"unet": Errors(1.1e-3, 1e-3, 0.0)}, "psnr_db": 44.0, "fallbacks": {}}, None),
        ({"peak_memory_bytes": 2**32 + 2**28, "first_image_s": {"cold": 3.0, "warm": 1.9}}, None),
    ],
)
def test_all_that_gets_worse_fails_by_name(bench, tmp_path, change, name):
    base = saved(tmp_path / "a.json", row("fused", 100, **BASE))
    new = saved(tmp_path / "b.json", row("fused", 80, **BASE | change))
    code, output, _ = bench("compare", base, new, "--format", "json")
    document = json.loads(output)
    assert (code, document["passed"]) == ((1, False) if name else (0, True))
    assert list(document["rows"][0]["regressions"]) == ([name] if name else [])
    assert f"| {name or '-'} | 100.0 |" in bench("compare", base, new, "--format", "markdown")[1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "nothing was compared"),
        ([row("other", 100)], "nothing was compared"),
        ([row("fused", 100, replace(SD15, steps=8))], "nothing was compared"),
        ([row("fused", 100), row("eager", [], status="pending")], "has not finished 1 of the base's rows"),
    ],
)
def test_a_comparison_that_was_not_made_does_not_pass(bench, tmp_path, rows, message):
    base, new = (
        saved(tmp_path / "a.json", row("fused", 100), row("eager", 300)),
        saved(tmp_path / "b.json", *rows),
    )
    code, output, errors = bench("compare", base, new, "--format", "json")
    assert (code, json.loads(output)["passed"]) == (2, False) and message in errors


def test_the_json_is_valid_for_one_round_and_any_name(bench, tmp_path):
    file = saved(tmp_path / "a.json", row("a\ud800", [100.0]))
    (line,) = json.loads(bench("compare", file, file, "--format", "json")[1], parse_constant=pytest.fail)[
        "rows"
    ]
    assert (line["variant"], line["time_ratio"]) == ("a\ud800", {"value": 1, "low": 0, "high": None})


def test_other_gpu_models_are_refused(bench, tmp_path):
    files = [saved(tmp_path / f"{gpu}.json", row("fused", 100), gpu=gpu) for gpu in ("H100", "A100")]
    code, output, errors = bench("compare", *files)
    assert (code, output) == (2, "")
    assert "H100" in errors and "A100" in errors


def test_a_pair_of_variants_from_one_file(bench, tmp_path):
    file = saved(tmp_path / "run.json", row("eager", 300), row("fused", 100))
    assert " faster " in bench("compare", file, file, "--pair", "eager", "fused")[1]
    assert "valid choices: eager, fused" in bench("compare", file, file, "--pair", "eager", "fast")[2]


def test_the_step_summary_is_appended_to(bench, tmp_path, monkeypatch):
    summary = tmp_path / "summary.md"
    summary.write_text("earlier\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    file = saved(tmp_path / "run.json", row("fused", 100))
    bench("compare", file, file)
    assert summary.read_text().startswith("earlier\n")
    assert "| fused | same |" in summary.read_text()
