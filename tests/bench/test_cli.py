"""No input ends in a traceback, and exit status 1 means a regression or a failed gate."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bench.made_up import row, saved

ROOT = Path(__file__).parents[2]
RELEASE = Path(__file__).parent / "release_0_1_0"
LONG = "x" * 5000


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--models sd3", "sd15, sd21, controlnet, sdxl"),
        ("--models own", "needs a checkpoint"),
        ("--variants fast", "eager, xformers, torch-compile"),
        ("--lossy fast", "eager, xformers, torch-compile"),
        ("--variants eager EAGER", "given twice"),
        ("--variants no_such_package.module:function", "cannot find the module 'no_such_package'"),
        ("--models sd15 sd15", "given twice"),
        ("--suite nope", "ablation, around-the-loop, headline"),
        ("--size 8192", "from 64 to 4096"),
        ("--batch 65", "from 1 to 64"),
        ("--rounds 1", "from 2 to 1000"),
        ("--setup offload", "model-offload, sequential-offload"),
        ("--setup no_such_package:function", "of the set-up 'no_such_package:function'"),
        ("--setup sequential-offload --device cpu", "needs a GPU"),
        ("--kind bursty", "steady, serving"),
        ("--suite serving --requests 30", "a multiple of 20"),
        ("--quick --requests 20", "--kind serving"),
        ("--suite serving --models cifar10", "valid models: sd15, sd21, controlnet, sdxl"),
        ("--memory-limit 80", "a multiple of eager's peak"),
        ("--memory-limit nan", "a multiple of eager's peak"),
        ("--memory-limit 1.1 --suite serving", "not valid for a serving run"),
        ("--prompts missing.txt", "cannot read the prompt file"),
        ("--prompts ~nobody-here/prompts.txt", "prompts:"),
        ("--models sd15 --checkpoint /no/such/folder", "a Hub id (owner/name), a folder or a .safetensors"),
        ("--models sd15 --checkpoint .", "no model_index.json"),
        ("--models sd15 sdxl --checkpoint .", "belongs to one model"),
        ("--models sdxl-refiner --steps 3", "give 4 to 999"),
        ("--retry-failed", "goes with --resume"),
        ("--redo", "needs the result file"),
        ("--quick -o .", "no ordinary file"),
        ("--quick --and", "between the flags of two runs"),
        ("--quick -o a.json --and --suite noise -o ./a.json", "a result file of their own"),
        ("--quick --and --suite noise --timeout 3600", "give it before the first --and"),
        ("--quick -o a.json --and --models sd15 sd15", "given twice"),
        ("reprot", "valid choices: run, report"),
        ("report", "required"),
        ("--jobs " + "9" * 400, "--jobs"),
        (f"--quick -o {LONG}", "too long"),
        (f"--suite {LONG}", "unknown suite"),
        (f"--checkpoint {LONG}", "is no checkpoint"),
        (f"--prompts {LONG}", "too long"),
        (f"report {LONG}", "too long"),
        (f"publish --root {LONG}", "too long"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_flags_get_one_line_and_write_nothing(bench, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    code, _, errors = bench(*words.split())
    assert (code, errors.count("\n")) == (2, 1)
    assert message in errors and len(errors) < 1000
    assert not list(tmp_path.iterdir())


def test_another_file_is_never_overwritten(bench, tmp_path):
    (tmp_path / "notes.json").write_text("[1, 2]")
    assert bench("--quick", "-o", tmp_path / "notes.json")[0] == 2
    assert (tmp_path / "notes.json").read_text() == "[1, 2]"


def test_the_longest_name_can_be_written(bench, machine):
    assert bench("--quick", "-o", "x" * 250 + ".json")[0] == 0


def places_in(node, path=()):
    """One of each kind: a list is known by its last item."""
    yield path
    items = (
        node.items()
        if isinstance(node, dict)
        else list(enumerate(node))[-1:]
        if isinstance(node, list)
        else []
    )
    for key, item in list(items)[-1:] if path[-1:] in [("versions",), ("rewrites",)] else items:
        yield from places_in(item, (*path, key))


@pytest.mark.slow
@pytest.mark.parametrize(
    "value", ["Infinity", "NaN", "9" * 400, "1e-320", "-1", "0"], ids=lambda text: text[:8]
)
def test_no_number_in_a_result_file_ends_in_a_traceback(bench, tmp_path, value):
    text, file = (RELEASE / "serving.json").read_text(), tmp_path / "run.json"
    tried = 0
    for *parents, key in list(places_in(json.loads(text)))[1:]:
        node = document = json.loads(text)
        for parent in parents:
            node = node[parent]
        if type(node[key]) in (int, float):
            node[key], tried = "here", tried + 1
            file.write_text(json.dumps(document).replace('"here"', value))
            code, _, errors = bench("report", file, "--format", "markdown")
            assert (code, errors.count("\n")) in [(0, 0), (2, 1)]
            assert code == 2 or value in ("1e-320", "-1", "0"), (parents, key)
    assert tried > 50


@pytest.mark.slow
@pytest.mark.parametrize(("new_ms", "code"), [(100, 0), (200, 1)])
def test_a_closed_pipe_changes_no_exit_status(tmp_path, new_ms, code):
    files = saved(tmp_path / "a.json", row("fused", 100)), saved(tmp_path / "b.json", row("fused", new_ms))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "compilefast.bench", "compare", *files]
    finished = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT, check=False)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (code, b"")


def test_no_output_or_page_has_the_projects_private_words(bench, machine, capsys):
    texts = [(ROOT / "docs" / name).read_text() for name in ("benchmarks.md", "results.md")]
    texts += bench("--suite", "serving", "--requests", "20", "--rounds", "2", "-o", "a.json")[1:]
    texts += [bench(*words)[1] for words in (["report", RELEASE / "steady.json", "--targets"], ["list"])]
    for command in ("run", "report", "compare"):
        with pytest.raises(SystemExit):
            bench(command, "--help")
        texts.append(capsys.readouterr().out)
    assert all(texts) and not re.findall(r"(?i)\b(?:bars?|twins?|soaks?|spoiled)\b", " ".join(texts))
