"""What the repository commits: pages and notebooks made from results/, and the exact counts."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from compilefast.bench import results
from compilefast.bench.project import counts, publish
from compilefast.bench.reading import compare
from tests.bench.made_up import row, saved

ROOT = Path(__file__).parents[3]
COUNTS = ROOT / "bench" / "counts.json"


def test_the_pages_are_what_the_results_give():
    assert publish.stale_pages(ROOT) == [], "run `make report`"


def test_the_noise_floor_is_same():
    run = results.read(ROOT / "results" / "h100-noise.json")
    assert {item.verdict for item in compare.compare(run, run, pair=publish.NOISE_PAIR)} == {"same"}


@pytest.mark.slow
def test_notebooks_run_and_are_committed_with_their_outputs():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

    def output_kinds(notebook):
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        return [[sorted(output.data) for output in cell.outputs if "data" in output] for cell in cells]

    joined = nbformat.v4.new_notebook()  # one kernel, since each takes seconds to start
    for name in ("variants", "ablation", "serving"):
        joined.cells += nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4).cells
        joined.cells.append(nbformat.v4.new_code_cell("%reset -f"))
    committed = output_kinds(joined)
    fresh = output_kinds(nbclient.execute(joined, cwd=str(ROOT / "notebooks")))
    assert [["image/png", "text/plain"]] in fresh
    assert committed == fresh, "run `make report`"


def test_publishing_keeps_the_rest_of_the_readme_and_notices_new_results(bench, tmp_path):
    readme, file = tmp_path / "README.md", tmp_path / "results" / "h100.json"
    readme.write_text("above\n{}\nold\n{}\nbelow\n".format(*publish.markers("headline")))
    saved(file, row("torch-compile", 500), row("fused", 250))
    assert bench("publish", "--root", tmp_path)[0] == 0
    text = readme.read_text()
    assert text.startswith("above\n") and text.endswith("\nbelow\n") and "\nold\n" not in text
    assert "| 125.0 | 250.0 | 2.00x" in text and "random weights" in text
    assert (tmp_path / "results" / "h100-speed.png").exists()
    assert bench("publish", "--root", tmp_path, "--check")[0] == 0
    saved(file, row("torch-compile", 500), row("fused", 200))
    assert bench("publish", "--root", tmp_path, "--check")[0] == 1


def test_a_block_is_empty_until_its_result_file_is_there(tmp_path):
    flux = results.Workload("flux", 1024, 1024, 8, dtype="bf16", scheduler="published")
    empty = "\n".join([*publish.markers("headline"), *publish.markers("transformers")])
    (readme := tmp_path / "README.md").write_text(empty)
    saved(tmp_path / "results" / "h100.json", row("fused", 250))
    assert publish.pages(tmp_path)[readme].endswith("\n".join(publish.markers("transformers")))
    for name in publish._SECTIONS.keys() - {"h100", "h100-noise"}:
        saved(tmp_path / "results" / f"{name}.json", row("torch-compile", 500, flux), row("fused", 400, flux))
    pages = publish.pages(tmp_path)
    assert "| flux, 1024x1024, 8 steps | 20.0 | 25.0 | 1.25x" in pages[readme]
    assert "## Transformers" in pages[tmp_path / "docs" / "results.md"]


def test_a_set_ups_row_stands_beside_its_peer_on_one_page(tmp_path):
    plain = results.Workload("sd15", 512, 512, 50)
    hooked = replace(plain, setup="hook")
    rows = [row("fused", 250, plain), row("fused-cached", 100, plain)]
    rows += [row("eager", 1600, hooked), row("fused", 400, hooked)]
    saved(tmp_path / "results" / "h100.json", row("fused", 250))
    saved(tmp_path / "results" / "h100-regions.json", *rows)
    (tmp_path / "README.md").write_text("".join([*publish.markers("headline"), *publish.markers("regions")]))
    readme, page = publish.pages(tmp_path).values()
    assert "| none | fused | - | 250 | - |" in readme
    assert "| none | fused-cached | fused | 100 / 250 | 2.50x" in readme
    assert "| hook | fused | eager | 400 / 1600 | 4.00x" in readme
    assert "offloading-and-hooks.md" in page and "400 / 1600" not in page


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",  # the counts workflow checks them all
    [
        name if name in ("unet-sd15", "vae") else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in counts.COMPONENTS
    ],
)
def test_the_exact_counts_are_as_committed(name):
    committed = {name: counts.read(COUNTS)[name]}
    assert not counts.differences(committed, counts.measure([name])), (
        f"if it is meant: {counts.UPDATE_COMMAND}"
    )
    assert not committed[name]["fallbacks"]


def test_a_changed_count_fails_and_names_the_command(bench, tmp_path, monkeypatch):
    changed = json.loads(COUNTS.read_text())
    changed["unet-sd15"]["rewrites"]["group_norm"] -= 1
    monkeypatch.setattr(counts, "measure", lambda: changed)
    code, output, _ = bench("counts", "--file", COUNTS)
    assert code == 1
    assert "unet-sd15, rewrites, group_norm" in output and counts.UPDATE_COMMAND in output
    assert bench("counts", "--file", tmp_path / "new.json", "--update")[0] == 0
    assert bench("counts", "--file", tmp_path / "new.json")[0] == 0
