"""Scales, and the weights and names of adapters, are data: a new one costs no recording."""

import functools

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

import compilefast
from compilefast.api import component_reports
from compilefast.bench.models import ip_adapter
from compilefast.graph.stages import DERIVED
from compilefast.runtime import execution
from tests.conformance.building import make, moved
from tests.conformance.inputs import Draw
from tests.conformance.likeness import differences
from tests.conformance.models import controls
from tests.pipelines import transformers
from tests.pipelines.test_lora import ATTENTION, adapter, load, unload
from tests.pipelines.twins import TOLERANCE, VISIBLE, Twins, distance


@pytest.fixture
def twins(device_with_graphs):
    return functools.partial(Twins, device=device_with_graphs)


def weigh(names, weights=None):
    return lambda pipe: pipe.set_adapters(names, weights)


def of_call(scale):
    return {"cross_attention_kwargs": {"scale": scale}}


def check_free(pair, *changes, **arguments):
    """Each change moves the image, is followed, and costs no recording."""
    previous = pair.check(**arguments)
    recordings = compilefast.stats(pair.fast).compiles
    for change in changes:
        if not isinstance(change, dict):
            pair.apply(change)
        current = pair.check(**arguments | (change if isinstance(change, dict) else {}))
        assert distance(current, previous) > VISIBLE
        previous = current
    assert compilefast.stats(pair.fast).compiles == recordings


def test_lora_scales_in_every_form(twins):
    pair = twins("sd15")
    pair.apply(load(adapter("sd15", 1) | adapter("sd15", 2, ("q_proj", "v_proj"), "text_encoder")))
    by_block = {"text_encoder": 0.3, "unet": {"down": 0, "mid": 2, "up": -0.5}}
    changes = weigh("a", 0.6), of_call(0.5), of_call(np.float64(1.5)), weigh("a", 0), weigh("a", [by_block])
    check_free(pair, *changes)


def test_another_lora_of_the_same_layers_whatever_its_name_and_rank(twins):
    pair = twins("sd15")
    targets = (*ATTENTION, "conv1")
    pair.apply(load(adapter("sd15", 1, targets), "a"))
    check_free(
        pair,
        load(adapter("sd15", 2, targets, rank=6), "b"),
        weigh("a"),
        lambda pipe: (unload(pipe), load(adapter("sd15", 3, targets, rank=2), "c")(pipe)),
    )


def test_another_lora_captures_only_the_merge_and_a_known_one_nothing(twins, monkeypatch):
    pair = twins("sd15")
    pair.apply(load(adapter("sd15", 1), "a"))
    pair.check()
    captured, capture = [], execution.capture
    monkeypatch.setattr(execution, "capture", lambda run, *more: captured.append(run) or capture(run, *more))
    check_free(pair, load(adapter("sd15", 2), "b"), weigh("a"), weigh("b"), weigh("a"))
    has_graphs = pair.stats.captures > 0
    assert [run.func.label for run in captured] == [DERIVED] * has_graphs


@pytest.mark.slow
def test_two_loras_keep_their_own_scales_in_either_order(twins):
    pair = twins("sd15")
    pair.apply(lambda pipe: [load(adapter("sd15", n), name)(pipe) for n, name in enumerate("abc")])
    pair.apply(weigh(["a", "b"], [0.9, 0.2]))
    check_free(pair, weigh(["b", "a"], [0.9, 0.2]), weigh(["c", "a"], [1, 0.5]), of_call(0.5))


@pytest.mark.slow
def test_a_lora_that_is_not_merged_has_free_scales_but_its_own_rank(twins):
    pair = twins("sd15", disable=["merge_lora"])
    pair.apply(load(adapter("sd15", 1), "a"))
    check_free(pair, weigh("a", 0.4), load(adapter("sd15", 2), "b"))
    before = pair.stats.compiles
    pair.apply(load(adapter("sd15", 3, rank=6), "c"))
    pair.check()
    assert pair.stats.compiles == before + 1
    assert pair.stats.rewrites["low_rank"]
    (report,) = component_reports(pair.fast.unet)
    assert report.recordings[-1].cause == "a LoRA of another rank"


@pytest.mark.slow
def test_dora(twins):
    pair = twins("sd15")
    pair.apply(load(adapter("sd15", 1, dora=True)))
    check_free(pair, weigh("a", 0.4), of_call(0.5))


@pytest.mark.slow
def test_float64_keeps_every_digit_of_a_scale(twins):
    pair = twins("sd15", convert=lambda pipe: pipe.to(torch.float64))
    pair.apply(load(adapter("sd15", 1)))
    arguments = torch.randn(1, 4, 8, 8), torch.tensor(5), torch.randn(1, 3, 32)
    arguments = [x.to(pair.device, torch.float64) for x in arguments]
    for scale in (0.1, 0.1 + 1e-9, 0.1):
        with torch.no_grad():
            fast, eager = (pipe.unet(*arguments, **of_call(scale))[0] for pipe in (pair.fast, pair.eager))
        assert (fast - eager).abs().max() < 1e-12


@pytest.mark.slow
def test_a_calls_scale_reaches_layers_that_are_not_read_as_data(twins):
    pair = twins("sd15")
    pair.apply(load(adapter("sd15", 1)))
    # A subclass may do anything with its scale.
    kind = type(pair.eager.unet.mid_block.attentions[0].transformer_blocks[0].attn1.to_v)
    subclass = type("Other", (kind,), {})
    for pipe in (pair.eager, pair.fast):
        for name, layer in pipe.unet.named_modules():
            if name.endswith("to_v"):
                layer.__class__ = subclass
    pair.check_changes(of_call(0.5), of_call(0.2))


@pytest.mark.slow
def test_with_a_model_that_is_split_into_regions(twins):
    pair = twins("sd15")
    pair.apply(load(adapter("sd15", 1)))
    pair.apply(lambda pipe: pipe.unet.conv_in.register_forward_hook(lambda *_: None))
    check_free(pair, weigh("a", 0.4), of_call(0.5), load(adapter("sd15", 2), "b"), **of_call(0.9))


@pytest.mark.slow
def test_a_peft_model_follows_the_adapters_that_each_image_of_a_batch_names(device):
    def wrapped():
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), config, "first")
        model.add_adapter("second", config)
        return model.to(device).eval()

    eager, fast, x = wrapped(), compilefast.compile(wrapped()), torch.randn(2, 8, device=device)
    both = ["first", "second"]
    for active, names in zip(both * 3, (None, None, both, both, ["second"] * 2), strict=False):
        arguments = {"adapter_names": names} if names else {}
        for model in (eager, fast):
            model.set_adapter(active)
        for _ in range(2):
            with torch.no_grad():
                torch.testing.assert_close(fast(x, **arguments), eager(x, **arguments))


def test_alike_blocks_each_keep_their_own_scale(device):
    def with_lora(pipe):
        torch.manual_seed(0)
        pipe.transformer.add_adapter(
            LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
        )
        return pipe

    eager, fast = (with_lora(transformers.deepened("flux", device)) for _ in range(2))
    compilefast.compile(fast.transformer)
    previous = transformers.latents(fast, "flux", steps=2)
    recordings = compilefast.stats(fast.transformer).compiles
    for block, call_scale in ((1, 1.0), (2, 0.5)):
        for pipe in (eager, fast):
            pipe.transformer.transformer_blocks[block].attn.to_v.set_scale("default", -3.0)
        arguments = {"steps": 2, "joint_attention_kwargs": {"scale": call_scale}}
        expected = transformers.latents(eager, "flux", **arguments)
        assert transformers.distance(transformers.latents(fast, "flux", **arguments), expected) < TOLERANCE
        assert transformers.distance(expected, previous) > VISIBLE
        previous = expected
    assert compilefast.stats(fast.transformer).compiles == recordings
    transformers.assert_all_fast(fast.transformer)


def load_ip_adapter(pipe):
    ip_adapter.load_into(pipe, tiny=True)


def ip_scale(value):
    return lambda pipe: pipe.set_ip_adapter_scale(value)


def test_an_ip_adapters_scale_is_free_unless_it_is_zero(twins):
    pair = twins("sd15")
    plain = pair.check()
    pair.apply(load_ip_adapter)
    first, second = torch.randn(2, 2, 1, 16, generator=torch.Generator().manual_seed(0)).to(pair.device)
    by_block = {"down": 0.2, "mid": 1, "up": 0.9}
    changes = {"ip_adapter_image_embeds": [second]}, ip_scale(0.4), ip_scale(by_block)
    check_free(pair, *changes, ip_adapter_image_embeds=[first])
    assert pair.stats.rewrites["fold_scale"]
    pair.check_changes(ip_scale(0.0), undo=ip_scale(by_block), ip_adapter_image_embeds=[first])
    pair.apply(lambda pipe: pipe.unload_ip_adapter())
    assert distance(pair.check(), plain) < TOLERANCE


@pytest.mark.slow
def test_an_ip_adapters_scale_for_each_masked_image(twins):
    pair = twins("sd15")
    pair.apply(load_ip_adapter)
    pair.apply(ip_scale([[0.5, 0.9]]))
    masks = torch.zeros(1, 2, 16, 16, device=pair.device)
    masks[0, 0, :8], masks[0, 1, 8:] = 1, 1
    embeds = torch.randn(2, 2, 16, generator=torch.Generator().manual_seed(0)).to(pair.device)
    arguments = {"ip_adapter_image_embeds": [embeds], "cross_attention_kwargs": {"ip_adapter_masks": [masks]}}
    check_free(pair, ip_scale([[1.5, 0.1]]), **arguments)


def union_of_two(draw, scale):
    args, kwargs = controls.union(draw)
    two = {"controlnet_cond": [controls.picture(draw) for _ in range(2)], "control_type_idx": [0, 1]}
    return args, kwargs | two | {"conditioning_scale": scale}


def controlnet(name):
    return next(case for case in controls.CASES if case.model.kind == name)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ControlNetUnionModel", lambda draw: union_of_two(draw, [draw.scale, 0.3])),
        pytest.param(
            "ControlNetUnionModel", lambda draw: union_of_two(draw, draw.scale), marks=pytest.mark.slow
        ),
        ("FluxControlNetModel", None),
        *(
            pytest.param(name, None, marks=pytest.mark.exhaustive)
            for name in (
                "SD3ControlNetModel",
                "SanaControlNetModel",
                "SparseControlNetModel",
                "UNetControlNetXSModel",
            )
        ),
    ],
)
def test_a_controlnets_scale(name, arguments, device):
    case = controlnet(name)
    eager, fast = make(case.model, device), compilefast.compile(make(case.model, device))
    results = []
    for scale in (1.0, 0.5, 0.0):
        torch.manual_seed(0)
        args, kwargs = moved((arguments or case.arguments)(Draw(scale=scale)), device)
        with torch.no_grad():
            results.append(eager(*args, **kwargs))
            assert not differences(fast(*args, **kwargs), results[-1])
    assert differences(results[0], results[1])
    assert (compilefast.stats(fast).compiles, compilefast.stats(fast).fast_calls) == (1, 3)
