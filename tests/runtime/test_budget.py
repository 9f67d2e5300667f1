"""Derived weights stay within their budget, and whatever is left out costs only speed."""

import dataclasses

import pytest
import torch

import compilefast
from compilefast.api import component_reports
from compilefast.runtime import notes, program
from compilefast.runtime.memory import budget_by_rule
from tests.engines.stories import step, tell, unet
from tests.passes.helpers import compiled, randn

GIB = 2**30


def derived_bytes(built):
    return sum(torch.Size(slot.shape).numel() * slot.dtype.itemsize for slot in built.stages.slots)


@pytest.mark.parametrize("limit", [0, 5_000, 20_000, 50_000])
def test_the_passes_keep_to_the_limit(limit, monkeypatch):
    def function(w, q, k, v, x):
        for _ in range(2):
            x = torch.nn.functional.conv2d(x, w, padding=1)
        tokens = x.flatten(2).transpose(1, 2)
        return sum(torch.nn.functional.linear(tokens, each).sin() for each in (q, k, v))

    monkeypatch.setattr(program, "budget_by_rule", lambda *_: limit)
    built = compiled(function, randn((16, 16, 3, 3), *[(16, 16)] * 3), randn((1, 16, 8, 8)))
    assert derived_bytes(built) == built.budget.spent <= limit
    assert (built.budget.refused == 0) == (limit == 50_000)


def test_explain_tells_of_a_smaller_budget(monkeypatch):
    def story(accelerate):
        models.append(accelerate(unet(), strict=True))
        yield step(models[-1])

    models = []
    monkeypatch.setattr(program, "budget_by_rule", lambda *_: 0)
    assert tell(story).fast_calls == 1
    (report,) = component_reports(models[-1])
    assert any("on a smaller budget" in note for note in report.notes)
    assert "smaller" in repr(compilefast.explain(models[-1]))


@pytest.mark.parametrize(("card", "model", "expected"), [(80, 4, 24), (80, 22, 12), (24, 22, 0)])
def test_the_rule_goes_by_the_card_and_the_model(card, model, expected, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: type("Card", (), {"total_memory": card * GIB})
    )
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    weights = [torch.empty(model * GIB, dtype=torch.uint8, device="meta")]
    assert budget_by_rule(weights, torch.device("cuda", 0)) == expected * GIB


@pytest.mark.parametrize("uses_fp8", [False, True])
def test_a_kernel_that_is_off_is_noted_with_a_warning_only_for_fp8(uses_fp8, monkeypatch):
    off = {"FP8 matrix product": "it failed its check"}
    for module in ("ops.dispatch", "runtime.notes"):
        monkeypatch.setattr(f"compilefast.{module}.kernels_off", lambda _: off)
    built = compiled(lambda x: x + 1, [], randn((2,)))
    built = dataclasses.replace(
        built, device=torch.device("cuda", 0), rewrites={"fp8_linear": 1} if uses_fp8 else {}
    )
    found = [(text, warns) for _, text, warns in notes.notes_on(built, wants_graphs=False) if text]
    assert found[0] == ("kernel off (FP8 matrix product): it failed its check", False)
    assert [warns and "slower than 16 bits" in text for text, warns in found[1:]] == [True] * uses_fp8
