from pathlib import Path

import pytest

from compilefast.bench.errors import BadInput
from compilefast.bench.project import counts
from compilefast.bench.running import prompts, suite
from compilefast.bench.running.plan import cases_of
from compilefast.bench.running.settings import workload_of
from compilefast.passes import FP8_PASSES, PASS_NAMES

SUITE = """
models = ["sd15", { model = "sdxl", dtype = "bf16" }]
variants = ["eager", "no graphs"]
size = "512x768"
prompts = "prompts.txt"

[define."no graphs"]
options = { cuda_graphs = false }
"""
PROMPTS = "a café at night\n\n  a fox, asleep  \n"


def settings_from(folder, text=SUITE, encoding="utf-8", newline="\n", **flags):
    (folder / "prompts.txt").write_text(PROMPTS, encoding=encoding, newline=newline)
    (folder / "mine.toml").write_text(text, encoding=encoding, newline=newline)
    return suite.settings_of(str(folder / "mine.toml"), flags)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_are_read_however_they_were_saved(tmp_path, encoding, newline):
    settings = settings_from(tmp_path, encoding=encoding, newline=newline)
    first, second = (workload_of(entry, "cuda") for entry in settings.models)
    assert (first.model, first.height, first.width, first.steps, first.dtype) == (
        "sd15",
        512,
        768,
        50,
        "fp16",
    )
    assert (second.model, second.steps, second.dtype) == ("sdxl", 30, "bf16")
    assert settings.variants[1].options == {"cuda_graphs": False}
    assert settings.prompts == ["a café at night", "a fox, asleep"]


def test_names_may_have_any_letter_case(tmp_path):
    text = 'Models = ["SDXL_Refiner"]\nVARIANTS = "Eager, Torch_Compile"\nDType = "Float16"'
    settings = settings_from(tmp_path, text)
    assert settings.models == [{"model": "sdxl-refiner", "dtype": "fp16"}]
    assert [variant.name for variant in settings.variants] == ["eager", "torch-compile"]


def test_flags_win_over_the_suite(tmp_path):
    settings = settings_from(tmp_path, dtype="fp32", variants=["fused"])
    assert [entry["dtype"] for entry in settings.models] == ["fp32", "fp32"]
    assert [variant.name for variant in settings.variants] == ["fused"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('modles = ["sd15"]', "unknown key 'modles'; valid choices: .*models"),
        ('models = ["sd3"]', "models: unknown model 'sd3'; valid choices: sd15, sd21"),
        ("models = [{ steps = 3 }]", "models: a table needs the key model"),
        ("models = []", "models: there are none"),
        ('scheduler = "heun"', "scheduler: .*valid choices: euler"),
        ("steps = true", "steps: .*from 1 to 999"),
        ("steps = 2\nSteps = 3", "steps is given twice"),
        ("size = 100", "size: .*multiples of 8"),
        ("format_version = 2", "valid versions: 1"),
        (
            '[define.x]\noptions = { disable = ["nope"] }',
            "define: x: options: unknown pass 'nope'.*group_norm",
        ),
        ("[define.x]\noptions = { graphs = 1 }", "unknown option 'graphs'.*cuda_graphs"),
        ("[define.Eager]", "no built-in variant has"),
        ("steps = ", "mine.toml: .*"),
        ("", "it is empty"),
        ("steps = 2\nrounds\xa0= 3", r"line 2 has a NO-BREAK SPACE \(U\+00A0\)"),
        ("steps = 2\u200b", "line 1 has a ZERO WIDTH SPACE"),
        ("models = [\n\u201csd15\u201d]", "line 2 has a LEFT DOUBLE QUOTATION MARK"),
        ("k" * 500_000 + " = 1", "unknown key 'kkk"),
        ("k." * 400_000 + "k = 1", "a key has over 64 parts"),
        (f"[define.{'k' * 5000}]", "up to 200 characters"),
        (f"checkpoint = '{'k' * 5000}'", "is no checkpoint"),
        ("steps = " + "9" * 5000, "mine.toml"),
        ("steps = " + "[" * 5000, "mine.toml"),
        ('prompts = "a\\u0000"', "prompts:"),
        ("#" * 2**20 + "\n", "over the limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_a_suite_is_named(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        settings_from(tmp_path, text)


def test_a_legacy_encoding_is_refused_with_its_line(tmp_path):
    with pytest.raises(BadInput, match=r"line 1 of the prompt file .* not UTF-8"):
        settings_from(tmp_path, encoding="cp1252")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("p.json", '["a fox, asleep", "a café"]', ["a fox, asleep", "a café"]),
        ("p.txt", '[\n  "a fox",\n  "a cat"\n]\n', ["a fox", "a cat"]),
        ("p.txt", "[cat|dog] on a sofa\n{red|blue} car", ["[cat|dog] on a sofa", "{red|blue} car"]),
        ("p.csv", 'id,Prompt\n1,"a fox, asleep"\n\n2,a cat\n', ["a fox, asleep", "a cat"]),
        ("p.csv", "id;prompt\n1;a fox, asleep\n  \n;\n", ["a fox, asleep"]),
        ("p.csv", "prompt\na fox, asleep", ["a fox, asleep"]),
        ("p.csv", "a cat\na fox, asleep", ["a cat", "a fox, asleep"]),
        ("p.csv", 'a cat\n"a fox, asleep"', ["a cat", "a fox, asleep"]),
        ("p.tsv", "Prompt\tKind\na fox, asleep\tanimal\n", ["a fox, asleep"]),
    ],
)
def test_prompt_files_give_their_prompts(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert prompts.checked(str(tmp_path / name)) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", '{"prompts": ["a fox"]}'),
        ("p.txt", '[{"prompt": "a fox"}]'),
        ("p.txt", '{"prompt": "a fox"}\n{"prompt": "a cat"}'),
        ("p.txt", '["a fox", "a cat",]'),
        ("p.txt", "['a fox']"),
        ("p.txt", "[]"),
        ("p.csv", "id,text\n1,a fox"),
        ("p.csv", "id,prompt\n1,a fox, asleep"),
        ("p.csv", "My list\n\nprompt\na fox"),
        ("p.yaml", "- a fox"),
    ],
)
def test_other_structure_is_never_taken_for_prompts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match="give a text file with one prompt a line"):
        prompts.checked(str(tmp_path / name))


def test_a_suite_can_declare_a_variant_lossy(tmp_path):
    text = 'lossy = ["b"]\n' + "".join(f'[define.{name}]\nfunction = "os:getcwd"\n' for name in "abc")
    assert [each.lossy for each in settings_from(tmp_path, text + "lossy = true").variants] == [
        False,
        True,
        True,
    ]


def test_weights_are_called_what_they_are(tmp_path):
    def weights(model, **keys):
        return workload_of({"model": model, **keys}, "cpu").weights

    assert weights("sd15") == "random"
    assert weights("cifar10") == weights("sd15", checkpoint="a/b") == "trained"
    assert weights("controlnet", checkpoint="a/b") == "partly trained"


@pytest.mark.parametrize("name", suite.shipped())
def test_shipped_suites_are_valid_and_listed(name, bench):
    assert len(cases_of(suite.settings_of(name, {}), "cuda")) >= 2
    assert name in bench("list")[1]


def test_the_ablation_adds_every_pass_of_the_unets_one_at_a_time():
    steps = suite.settings_of("ablation", {}).variants[2:]
    passes = set(PASS_NAMES) - set(FP8_PASSES)  # those are off at this precision
    enabled = [passes - set(variant.options["disable"]) for variant in steps]
    counted = counts.read(Path(__file__).parents[3] / "bench" / "counts.json").values()
    in_the_unets = {name for component in counted for name in component["rewrites"]}
    assert enabled[0] & in_the_unets == {"simplify", "channels_last"}
    for variant, before, after in zip(steps[1:], enabled, enabled[1:], strict=False):
        assert after == before | {variant.name.removeprefix("+ ")} != before
    assert enabled[-1] == passes
