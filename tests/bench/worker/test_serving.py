"""Serving runs, on tiny models."""

import time
from itertools import pairwise

import pytest
import torch

from compilefast.bench import results, traffic
from compilefast.bench.models.catalog import TRANSFORMERS
from compilefast.bench.results import OUT_OF_MEMORY, Serving
from compilefast.bench.running import gate, plan, prompts, suite
from compilefast.bench.running.settings import workload_of
from compilefast.bench.variants import VARIANTS, Variant
from compilefast.bench.worker import loras, recipes
from compilefast.bench.worker.serving import ServingSession
from compilefast.bench.worker.session import Session
from tests.bench import local, made_up

pytestmark = pytest.mark.usefixtures("local_workers")

OWN = "tests.bench.own_variants:"
SHORT = ["--suite", "serving", "--device", "cpu", "--models", "sd15", "--steps", "1", "--requests", "20"]


SETTINGS = {"device": "cpu", "prompts": list(prompts.BUILT_IN), "requests": 20}


def session_of(workload, variant):
    session = ServingSession(workload, variant, **SETTINGS)
    session.build()
    return session


def expected(role, workload):
    return local.reference(role, workload=workload, variant=VARIANTS["eager"], **SETTINGS)


def endured(workload, variant, *references):
    session = session_of(workload, variant)
    session.start()
    return gate.endurance_checks(workload, session.endurance(), *references)


@pytest.mark.slow
def test_a_run_measures_every_target_though_a_reference_first_ran_out_of_memory(
    bench, tmp_path, local_workers
):
    file = tmp_path / "run.json"
    local_workers.failures["eager_endurance"] = OUT_OF_MEMORY, "CUDA out of memory"
    words = [*SHORT, "--variants", "eager", "fused", "--rounds", "2", "--memory", "64", "-o", file]
    code, output, log = bench(*words)
    eager, fused = results.read(file).rows
    assert (code, eager.status, fused.status) == (0, "ok", "ok")
    assert "it will be tried alone" in log
    assert "Serving targets" in output and "not measured" not in output
    for row in (eager, fused):
        assert [timed.request for timed in row.serving.stream] == traffic.stream(row.workload)
    assert (eager.serving.changes, eager.serving.soak) == ([], [])
    assert [timed.request for timed in fused.serving.changes] == traffic.changes(fused.workload)
    assert [sample.seed for sample in fused.serving.lora_samples] == [1, 2]
    assert (len(fused.serving.soak), fused.serving.soak_fallbacks) == (20, {})
    assert fused.rewrites["merge_lora"]
    new_size, again = fused.serving.changes[:2]
    assert new_size.recordings > 0 == again.recordings
    asked = local_workers.asked
    assert asked.index("stream") > max(asked.index("endurance"), asked.index("fp32_endurance"))
    assert "requests 20, and this run 40" in bench(*words, "--resume", "--requests", "40")[2]


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "flux" else pytest.mark.exhaustive)
        for name in TRANSFORMERS
    ],
)
def test_a_transformer_is_served_at_new_sizes_prompt_lengths_and_loras(model):
    workload = workload_of({"model": model, "kind": "serving", "steps": 2}, "cpu")
    session, lengths = session_of(workload, VARIANTS["eager"]), []

    def note_length(_module, args, kwargs):
        prompt = kwargs["encoder_hidden_states"] if "encoder_hidden_states" in kwargs else args[2]
        lengths.append(len(prompt[0]))

    with session.model.transformer.register_forward_pre_hook(note_length, with_kwargs=True):
        assert all(timed.finite for timed in session.stream()["timed"])
    assert {77, 130} < set(lengths)
    if TRANSFORMERS[model].takes_loras:
        outputs = []
        for request in traffic.changes(workload)[2::2]:
            session._loras.set_for(request, session.model)
            outputs.append(session._outputs(request, seed=0)["transformer"].tobytes())
        assert outputs[0] == outputs[-1] and len(set(outputs)) == 4  # the last has the first one's LoRA


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["flux", "qwen-image"])
def test_a_transformers_run_measures_every_target(bench, model):
    words = ["--suite", "serving-transformers", "--device", "cpu", "--models", model, "--steps", "2"]
    code, output, _ = bench(*words, "--dtype", "bf16")
    assert code == 0 and "unseen prompt length" in output and "not measured" not in output


@pytest.mark.parametrize(
    "model", ["sdxl-ip-adapter", "sdxl-union", pytest.param("controlnet", marks=pytest.mark.exhaustive)]
)
def test_an_adapters_scale_reaches_the_model_and_is_in_the_endurance_test(model):
    workload = workload_of({"model": model, "kind": "serving"}, "cpu")
    session, outputs = session_of(workload, VARIANTS["eager"]), []
    plain, scaled = results.Request(64, 64), traffic.changes(workload)[0]
    for request in (plain, scaled, plain):
        session._loras.set_for(request, session.model)
        outputs.append(session._outputs(request, seed=0)["unet"].tobytes())
    assert outputs[0] == outputs[2] != outputs[1]
    assert len({(each.scale, each.adapter_scale) for each in traffic.endurance(workload, 20)}) == 3


def test_the_rounds_take_turns_between_one_lora_and_none_at_all(monkeypatch):
    def measure(session, round_index):
        adapters = session.model.get_list_adapters().get("unet", [])
        seen.append((adapters, any("lora" in name for name, _ in session.model.unet.named_modules())))
        return dict.fromkeys(("sample", "finite", "short_of_memory", "activity", "fallbacks"))

    session, seen = session_of(workload_of({"model": "sd15", "steps": 1}, "cpu"), VARIANTS["eager"]), []
    monkeypatch.setattr(traffic, "changes", lambda _: [results.Request(64, 64, lora=2)])
    monkeypatch.setattr(Session, "measure", measure)
    session.changes()
    for index in range(2):
        session.measure(index)
    plain, adapted = ([], False), (["lora1"], True)
    assert seen == [plain, adapted, adapted, plain]


@pytest.mark.slow
def test_a_variant_that_ignores_lora_switches_is_inaccurate(bench, tmp_path, local_workers):
    file = tmp_path / "run.json"
    code, output, _ = bench(*SHORT, "--variants", f"{OWN}ignores_lora_switches", "--rounds", "2", "-o", file)
    (row,) = results.read(file).rows
    assert (code, row.status) == (1, "inaccurate")
    assert row.cause.startswith("16 of 20 requests of the endurance test differ from eager; in request 5")
    assert [bool(check.fault) for check in row.serving.soak] == [
        check.request.lora != 1 for check in row.serving.soak
    ]
    assert "16 (missed)" in output


@pytest.mark.exhaustive
def test_a_stale_size_differs_in_half_precision_too():
    workload = workload_of({"model": "sdxl", "kind": "serving", "dtype": "bf16", "steps": 1}, "cpu")
    eager, fp32 = (expected(role, workload) for role in ("eager_endurance", "fp32_endurance"))
    checks = endured(workload, Variant("stale", f"{OWN}keeps_its_first_size"), eager, fp32)
    moved = [(check.request.height, check.request.width) != (64, 64) for check in checks]
    assert any(moved) and ["over twice eager's" in check.fault for check in checks] == moved

    reserved = {"reserved_bytes": [1] * 20}
    assert not any(check.fault for check in gate.endurance_checks(workload, eager | reserved, eager, fp32))
    one_late = {"outputs": [eager["outputs"][0], *eager["outputs"][:-1]]}
    late = gate.endurance_checks(workload, one_late | reserved, eager, fp32)[1]
    assert late.fault and late.accuracy["unet"].against_fp32 is None  # it has another size


@pytest.mark.slow
def test_a_small_fault_in_the_second_step_alone_differs():
    workload = workload_of({"model": "sd15", "kind": "serving", "steps": 1}, "cpu")
    eager = expected("eager_endurance", workload)
    checks = endured(workload, Variant("late", f"{OWN}errs_after_its_first_step"), eager, eager)
    assert all("the unet error" in check.fault for check in checks)


@pytest.mark.slow
def test_an_endurance_test_that_could_not_see_a_stale_lora_does_not_pass(monkeypatch):
    monkeypatch.setattr(loras, "STRENGTH", 0.0)
    workload = workload_of({"model": "sd15", "kind": "serving"}, "cpu")
    eager = session_of(workload, VARIANTS["eager"]).eager_endurance()
    checks = gate.endurance_checks(workload, eager | {"reserved_bytes": [1] * 20}, eager, eager)
    assert "would have passed too" in gate.why_wrong(Serving(20, soak=checks))


def test_loading_a_lora_is_left_out_of_the_latency(monkeypatch):
    session, clock = session_of(workload_of({"model": "sd15", "steps": 1}, "cpu"), VARIANTS["eager"]), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    session.model.set_adapters = lambda *_: clock.__setitem__(0, clock[0] + 100)
    session.model.unet.register_forward_hook(lambda *_: clock.__setitem__(0, clock[0] + 1))
    timed = session._timed(results.Request(64, 64, lora=1), seed=0)
    assert (timed.setup_ms, timed.wall_ms) == (100e3, 1e3)


@pytest.mark.parametrize("workload", [made_up.SD15, made_up.SDXL, results.Workload("sd15", 64, 64, 4)])
def test_the_endurance_test_has_forty_sizes_and_five_loras_in_each_half(workload):
    requests = traffic.endurance(workload, 200)
    halves = requests[:100], requests[100:]
    first, second = ({(request.height, request.width) for request in half} for half in halves)
    assert (len(requests), len(first), first) == (200, 40, second)
    assert [len({request.lora for request in half}) for half in halves] == [5, 5]
    switches = [(old, new) for old, new in pairwise(requests) if old.lora != new.lora]
    assert switches and all((old.height, old.width) == (new.height, new.width) for old, new in switches)


def test_stock_has_torchs_default_for_dynamic_shapes_and_only_sd15(monkeypatch):
    def dynamic_of(name):
        cases = plan.cases_of(suite.settings_of(name, {"variants": ["torch-compile"]}), "cuda")
        given = set()
        monkeypatch.setattr(torch, "compile", lambda function, mode, dynamic: given.add(dynamic))
        pipe = session_of(workload_of({"model": "sd15"}, "cpu"), VARIANTS["eager"]).model
        recipes.with_torch_compile(pipe, **cases[0].variant.options)
        return [case.workload.model for case in cases], given

    assert dynamic_of("serving") == (["sd15"], {None})
    assert dynamic_of("quick") == (["sd15"], {False})
