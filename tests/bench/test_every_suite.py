"""Each shipped suite runs to its end on the CPU, so that a fault of the harness costs no time on a GPU."""

import pytest

from compilefast.bench import results
from compilefast.bench.running import suite

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("name", suite.shipped())
def test_it_runs_small(name, bench, request, tmp_path, monkeypatch):
    """Without the variants that use Inductor, which would compile for hours in all."""
    settings = suite.settings_of(name, {})
    quick = [variant for variant in settings.variants if variant.startup != "minutes"]
    monkeypatch.chdir(tmp_path)
    if all(variant.ranks == 1 for variant in quick):
        request.getfixturevalue("local_workers")
    words = ["--device", "cpu", "--size", 64, "--steps", 4, "--rounds", 2, "--caches", "shared"]
    if any(entry["model"] == "cifar10" for entry in settings.models):
        words += ["--checkpoint", request.getfixturevalue("cifar10_checkpoint"), "--batch", 1]
    if any(entry.get("kind") == "serving" for entry in settings.models):
        words += ["--requests", 20]
    code, _, log = bench(
        "--suite", name, *words, "--variants", *(each.name for each in quick), "-o", "a.json"
    )
    rows = results.read("a.json").rows
    assert code == 0, log
    assert any(row.status in results.PASSED for row in rows)
    assert bench("report", "a.json", "--targets")[0] == bench("compare", "a.json", "a.json")[0] == 0
