import pytest

from compilefast.bench import suite
from compilefast.bench.errors import BadInput
from compilefast.bench.running.plan import cases_of
from compilefast.bench.settings import workload_of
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
    ("words", "message"),
    [
        ("--models sd3", "sd15, sd21, controlnet, sdxl"),
        ("--variants fast", "eager, xformers, torch-compile"),
        ("--variants eager EAGER", "given twice"),
        ("--variants no_such_package.module:function", "cannot find the module 'no_such_package'"),
        ("--variants package.module:function", "cannot find the module 'package'"),
        ("--models sd15 sd15", "given twice"),
        ("--suite nope", "ablation, headline"),
        ("--size 8192", "from 64 to 4096"),
        ("--batch 65", "from 1 to 64"),
        ("--rounds 1", "from 2 to 1000"),
        ("--prompts missing.txt", "cannot read the prompt file"),
        (
            "--models sd15 --checkpoint /no/such/folder",
            "a Hub id (owner/name), a folder or a .safetensors file",
        ),
        ("--models sd15 --checkpoint .", "no model_index.json"),
        ("--checkpoint .", "belongs to one model"),
        ("--models sdxl-refiner --steps 3", "give 4 to 999"),
        ("--retry-failed", "goes with --resume"),
        ("--redo", "needs the result file"),
        ("reprot", "valid choices: run, report"),
    ],
)
def test_bad_flags_get_one_line_and_write_nothing(bench, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    code, _, errors = bench(*words.split())
    assert code == 2
    assert message in errors
    assert errors.count("\n") == 1
    assert not list(tmp_path.iterdir())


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


def test_the_ablation_adds_every_pass_one_at_a_time():
    steps = suite.settings_of("ablation", {}).variants[2:]
    passes = set(PASS_NAMES) - set(FP8_PASSES)  # those are off at this precision
    enabled = [passes - set(variant.options["disable"]) for variant in steps]
    assert enabled[0] == {"simplify", "merge_lora", "channels_last"}
    for variant, before, after in zip(steps[1:], enabled, enabled[1:], strict=False):
        assert after == before | {variant.name.removeprefix("+ ")} != before
    assert enabled[-1] == passes
