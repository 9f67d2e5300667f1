"""The FP8 pass over gated transformer blocks."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from compilefast.ops import fp8
from compilefast.ops.fp8 import quantize
from compilefast.passes.fp8 import fp8_blocks
from compilefast.passes.linear import joined_linear
from compilefast.runtime import notes, program
from compilefast.runtime.memory import budget_by_rule
from tests.passes.helpers import compiled, randn

C, HIDDEN, RANK, GIB = 32, 64, 8, 2**30
SHAPES = {
    **dict.fromkeys(("embed", "q", "k", "v", "out", "last"), (C, C)),
    **dict.fromkeys(("wide", "gate"), (HIDDEN, C)),
    "narrow": (C, HIDDEN),
    "joined": (C, C + HIDDEN),
    "modulation": (3 * C, C),
    "bias": (HIDDEN,),
    "down": (RANK, C + HIDDEN),
    "up": (3 * C, RANK),
}


class Model(SimpleNamespace):
    def layer(self, name, x, bias=True):
        weight = getattr(self, name)
        outputs, inputs = weight.shape
        y = F.linear(x, weight, self.bias[:outputs] if bias else None)
        for index in range(self.adapters):
            down, up = self.down[:, :inputs], self.up[:outputs]
            y = y + F.linear(F.linear(x, down.roll(2 * list(SHAPES).index(name) + index, 1)), up) * (
                0.3 + index
            )
        return y

    def block(self, x, time, branch):
        gate, scale, shift = F.linear(time, self.modulation).chunk(3, -1)
        return x + gate * branch(self, F.layer_norm(x, (C,)) * (1 + scale) + shift)

    def attend(self, x):
        return F.scaled_dot_product_attention(*(self.layer(name, x, name != "k") for name in "qkv"))

    def attention(self, x):
        return self.layer("out", self.attend(x))

    def gelu(self, x):
        return self.layer("narrow", F.gelu(self.layer("wide", x), approximate="tanh"))

    def swiglu(self, x):
        return self.layer("narrow", F.silu(self.layer("gate", x, False)) * self.layer("wide", x, False))

    def parallel(self, x):
        return self.layer(
            "joined", torch.cat([self.attend(x), F.gelu(self.layer("wide", x), approximate="tanh")], 2)
        )


def build(function, adapters=0, time=(2, 1, C), **options):
    """e4m3 has fp32's bits here, so that its rounding hides no mistake."""

    def run(*tensors):
        return function(Model(**dict(zip(SHAPES, tensors, strict=False)), adapters=adapters), *tensors[-2:])

    weights = [w / w.shape[-1] ** 0.5 for w in randn(*SHAPES.values())]
    with mock.patch.object(fp8, "E4M3", torch.float32), mock.patch.object(quantize, "E4M3", torch.float32):
        return compiled(run, weights, randn((2, 9, C), time), precision="fp8", relative_error=1e-4, **options)


def blocks(*branches):
    def function(model, x, time):
        for branch in branches:
            x = model.block(x, time, branch)
        return x

    return function


def launches(built):
    return {
        name: count for name, count in built.stages.step_ops.items() if name != "scaled_dot_product_attention"
    }


@contextlib.contextmanager
def limited_to(limit):
    with mock.patch.object(program, "budget_by_rule", return_value=limit):
        yield


@pytest.fixture(autouse=True)
def small_layers_count(monkeypatch):
    monkeypatch.setattr(fp8, "why_unfit", lambda device=None: None)
    monkeypatch.setattr(fp8_blocks, "BREAK_EVEN_WIDTH", 0)
    monkeypatch.setattr(joined_linear, "MIN_ROWS", 1)


# The layers, and the products that they become: one for an input's layers with a bias, one for those without.
BRANCHES = [(Model.attention, 4, 3), (Model.gelu, 2, 2), (Model.swiglu, 3, 2), (Model.parallel, 5, 3)]


@pytest.mark.parametrize(("branch", "layers", "products"), BRANCHES)
@pytest.mark.parametrize("adapters", [0, 2])
@pytest.mark.parametrize(
    "disable", [(), ("merge_lora",), ("merge_lora", "pack_projections", "joined_linear")]
)
def test_a_block_alone_takes_one_quantisation_for_each_input(branch, layers, products, adapters, disable):
    built = build(blocks(branch), adapters, disable=disable)
    expected = {"fp8_modulated_norm": 1, "fp8_linear": products, "quantize_activated": 1, "gated_residual": 1}
    assert launches(built) == expected | {"linear": 1}
    assert "pack_projections" not in disable or built.rewrites["fp8_blocks"] == layers
    kept = [slot for slot in built.stages.slots if len(slot.shape) == 2]
    assert len(kept) == products and all(slot.dtype is torch.float32 for slot in kept)


@pytest.mark.parametrize("time", [(2, 1, C), (2, 9, C)], ids=["per image", "per token"])
def test_embedders_modulation_and_the_output_layer_stay(time):
    def function(model, x, time):
        x = model.layer("embed", F.rms_norm(x, (C,), eps=1e-3))
        x = blocks(Model.gelu, Model.swiglu)(model, x, time)
        return model.layer("last", F.layer_norm(x, (C,)) * (1 + time))

    found = launches(build(function, time=time))
    assert (found["linear"], found["fp8_linear"]) == (3, 4)
    assert (found["fp8_residual_norm"], found["residual_norm"]) == (1, 1)


def test_a_branch_may_end_in_a_plain_add():
    def function(model, x, _):
        for branch in (model.gelu, model.swiglu):
            x = x + branch(F.rms_norm(x, (C,), eps=1e-3))
        return x

    assert "linear" not in launches(build(function))


def test_a_narrow_layer_does_not_repay_a_kernel_of_its_own(monkeypatch):
    monkeypatch.setattr(fp8_blocks, "BREAK_EVEN_WIDTH", C)
    found = launches(build(blocks(Model.attention, Model.gelu)))
    assert (found["linear"], found["quantize_activated"]) == (2, 1)


NEAR_MISSES = {
    "the weight moves": lambda model, x: F.linear(x, model.q * x.mean()),
    "an odd width": lambda model, x: F.linear(F.linear(x, model.wide[:40]).sin(), model.narrow[:, :40]),
    "one row an image": lambda model, x: x * F.linear(x.mean(1, keepdim=True), model.q),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    assert "fp8_blocks" not in build(blocks(NEAR_MISSES[name])).rewrites


def test_a_norm_with_another_reader_is_quantised_apart():
    found = launches(build(blocks(lambda model, x: model.layer("q", x) * x.sin())))
    assert (found["modulated_norm"], found["quantize_activated"], found["fp8_linear"]) == (1, 1, 1)


def two_streams(model, x, time):
    few = model.block(x[:, :2], time, Model.swiglu)
    return few, model.block(x.sin(), time, Model.gelu)


GELU_BYTES = HIDDEN * (C + 4) + C * (HIDDEN + 4)


@pytest.mark.parametrize("adapters", [0, 1])
def test_a_short_budget_goes_to_the_layers_with_most_tokens(adapters):
    with limited_to(GELU_BYTES):
        built = build(two_streams, adapters, disable=["pack_projections"])
    assert built.rewrites["fp8_blocks"] == 2
    assert ("gated" if adapters else "linear_gated") in built.stages.step_ops
    assert (built.budget.spent, built.budget.unquantized) == (GELU_BYTES, 3)
    assert any(text and "budget" in text for _, text, _ in notes.notes_on(built, wants_graphs=False))


@pytest.mark.parametrize("limit", [GELU_BYTES, 8 * C * HIDDEN, 16 * C * HIDDEN], ids=["none", "one", "both"])
def test_merged_or_not_a_lora_costs_no_memory(limit):
    with limited_to(limit):
        budget = build(blocks(Model.gelu), adapters=1).budget
    assert (budget.spent, budget.refused, budget.unquantized) == (GELU_BYTES, 0, 0)


@pytest.mark.parametrize(
    ("card", "model", "expected"), [(80, 38, 19), (48, 22, 11), (24, 22, 0), (8, 2, 4 / 3)]
)
def test_the_rule_goes_by_the_card_and_the_model(card, model, expected, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=card * GIB)
    )
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    weights = [torch.empty(model * GIB, dtype=torch.uint8, device="meta")]
    assert budget_by_rule(weights, torch.device("cuda", 0), fp8=True) == int(expected * GIB)
