"""Variants on several ranks, rehearsals of one, and the projection."""

from dataclasses import replace
from pathlib import Path

import pytest

from compilefast.bench import load, results
from compilefast.bench.reading import ranks
from compilefast.bench.results import Errors, Exchanges
from compilefast.bench.running import suite
from compilefast.parallel import mesh
from tests.bench import made_up
from tests.bench.made_up import row, saved

BRIEF = ["--rounds", "2", "--caches", "shared", "-o", "a.json"]


@pytest.mark.parametrize(
    ("flags", "name", "count", "parallel"),
    [
        ({"ranks": "3"}, "3 ranks", 3, "auto"),
        ({"split": ["Patches = 2,", "guidance=2"]}, "guidance=2 patches=2", 4, {"guidance": 2, "patches": 2}),
        (
            {"split": {"sequence": 6}, "ranks": 6, "rehearsal": True},
            "share of sequence=6",
            6,
            {"sequence": 6},
        ),
    ],
)
def test_a_split_is_measured_beside_one_gpu(flags, name, count, parallel):
    whole, split = suite.settings_of(None, flags).variants
    assert (whole.name, split.name, split.ranks, split.options["parallel"]) == (
        "fused",
        name,
        count,
        parallel,
    )
    assert not split.lossy


def test_stale_patches_count_as_lossy():
    assert suite.settings_of(None, {"split": "patches=2 stale-after=5"}).variants[-1].lossy


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--ranks 4 --split patches=2", "takes 2 ranks, not 4"),
        ("--split patches=1", "takes 1 ranks, not 2 to 64"),
        ("--split auto", "give ranks"),
        ("--rehearsal", "give ranks"),
        ("--split rows=2", "valid choices: guidance, sequence, patches, stale_after"),
        ("--split 2", "degrees as in"),
        ("--split patches=2 patches=2", "given twice"),
        ("--split guidance=4", "guidance must be 1 or 2"),
        ("--ranks 2 --kind serving", "not valid for a serving run"),
        ("--suite own.toml", "give the keys split and ranks"),
    ],
)
def test_a_bad_split_is_refused(bench, machine, words, cause):
    Path("own.toml").write_text('[define.own]\noptions = { parallel = "auto" }')
    code, _, error = bench(*words.split())
    assert code == 2 and cause in error


@pytest.mark.parametrize(("gpus", "status"), [(1, "checked"), (3, "checked"), (4, "ok")])
def test_only_ranks_with_a_gpu_each_have_a_speed(bench, machine, gpus, status):
    machine.card = replace(machine.card, gpus=gpus)
    code, output, _ = bench("--models", "sd15", "--variants", "eager", "--ranks", "4", *BRIEF)
    split = load("a.json").iloc[-1]
    assert (code, split["status"], split["ranks"]) == (0, status, 4)
    assert set(split[["it_per_s", "wall_ms", "speedup_over_eager"]].isna()) == {status == "checked"}
    assert ("ranks shared a GPU" in output) == ("1.00x (" not in output) == (status == "checked")


def test_ranks_that_share_a_card_are_planned_with_the_memory_of_all(bench, machine):
    def planned(gpus):
        machine.card = replace(machine.card, gpus=gpus)
        Path("four.toml").write_text("[define.four]\nranks = 4")
        log = bench("--suite", "four.toml", "--models", "sdxl", *BRIEF)[2]
        return int(log.split("sdxl four: next; ")[1].split()[0])

    assert planned(1) == pytest.approx(4 * planned(4), abs=2)


def test_a_row_with_no_speed_is_still_compared_for_accuracy(bench, tmp_path):
    def file(name, wall_ms, error):
        accuracy = {"unet": Errors(error, 1e-3, 0.0)}
        return saved(tmp_path / name, row("2 ranks", wall_ms, status="checked", accuracy=accuracy))

    base = file("base", 100, 1e-3)
    assert bench("compare", base, file("slow", 900, 1e-3))[0] == 0
    assert bench("compare", base, file("wrong", 100, 1.9e-3))[0] == 1


def test_the_projection_adds_each_exchange_of_a_step_to_the_share():
    exchanges = {
        "unet": Exchanges("patches=4", calls=100, count=50, bytes_out=150 * 10**6),  # two calls a step
        "vae.decoder": Exchanges("patches=4", calls=1, count=999, bytes_out=10**9),
    }
    share = row("share", [500.0] * 2, status="rehearsed", ranks=4, is_rehearsal=True, exchanges=exchanges)
    (table,) = ranks.report(made_up.run(row("fused", [2000.0] * 2), share))
    nvlink, pcie = 8 + 100 * 0.010 + 300 / 300, 8 + 100 * 0.025 + 300 / 25
    projected = [f"{ms:.1f} ({32 / ms:.2f}x)" for ms in (nvlink, pcie)]
    assert table.rows[0][2:] == ["patches=4", "4", "100", "286.10", "32.0", "8.0", "0.25", *projected]
    assert table.title.startswith("Projection") and "no two GPUs" in table.notes[0]


@pytest.mark.slow
def test_a_rehearsal_gives_its_exchanges_and_no_speed(bench, local_workers, monkeypatch):
    monkeypatch.setattr(mesh, "_meshes", [])  # a worker rehearses for as long as its process lives
    Path("share.toml").write_text('[define.share]\nsplit = "guidance=2"\nrehearsal = true')
    try:
        code, output, _ = bench(
            "--suite", "share.toml", *["--device", "cpu", "--models", "sd15", "--steps", "2"], *BRIEF
        )
    finally:
        local_workers.sessions[-1]._for_life.close()
    (share,) = results.read("a.json").rows
    assert (code, share.status, share.accuracy) == (0, "rehearsed", {})
    half_of_the_output = 4 * 8 * 8 * 4
    assert share.exchanges["unet"] == Exchanges("guidance=2", 2, 1, half_of_the_output)
    assert "Projection" in output and load("a.json")["it_per_s"].isna().all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_real_ranks_pass_the_gate(bench, tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    code, output, _ = bench("--device", device, "--tiny", "--models", "sdxl", "--split", "patches=2", *BRIEF)
    _, split = results.read("a.json").rows
    assert (code, split.exchanges["unet"].split, split.fallbacks) == (0, "patches=2", {})
    assert split.status == ("checked" if split.shares_device else "ok") and "Several ranks" in output
