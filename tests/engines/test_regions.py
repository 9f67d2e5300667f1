"""The user's own code runs as often as in eager and on the same values. The rest is fused around it."""

import copy
import gc
import pickle
import threading

import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from peft import LoraConfig

import compilefast
from compilefast.runtime.execution import Execution
from tests.conformance.likeness import differences
from tests.engines.stories import step, tell, unet
from tests.pipelines.transformers import assert_all_fast, deepened, latents, notes_of
from tests.pipelines.twins import TOLERANCE, distance
from tests.runtime import pretend_graphs

PLACES = (
    "",
    "down_blocks.0",
    "down_blocks.0.attentions.0.transformer_blocks.0.attn2",
    "up_blocks.1.resnets.0.conv1",
)


def hooked(layer, seen):
    def before(module, args):
        seen.append(copy.deepcopy(args))

    def after(module, args, output):
        seen.append(copy.deepcopy(output))

    layer.register_forward_pre_hook(before)
    layer.register_forward_hook(after)


def wrapped(layer, seen):
    forward = layer.forward

    def wrapper(*args, **kwargs):
        seen.append(copy.deepcopy(result := forward(*args, **kwargs)))
        return result

    layer.forward = wrapper


def overridden(layer, seen):
    class Own(type(layer)):
        def forward(self, *args, **kwargs):
            seen.append(copy.deepcopy(result := super().forward(*args, **kwargs)))
            return result

    if "config" not in dir(layer):
        layer.__class__ = Own
    else:
        wrapped(layer, seen)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("meddle", [hooked, wrapped, overridden])
@pytest.mark.slow
def test_own_code_sees_what_it_would_in_eager(meddle, place):
    def story(accelerate):
        model, seen = accelerate(unet(), strict=True), []
        yield step(model)
        meddle(model.get_submodule(place), seen)
        yield step(model), step(model), seen

    assert tell(story).fast_calls == 3


class Counting(AttnProcessor2_0):
    calls = 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return super().__call__(*args, **kwargs) * self.calls


def test_explain_names_the_parts_and_the_cause_of_each_split():
    model = compilefast.compile(unet())
    model.down_blocks[0].attentions[0].transformer_blocks[0].attn2.set_processor(Counting())
    hooked(model.down_blocks[0].attentions[0].transformer_blocks[0].norm1, [])
    with torch.no_grad():
        step(model)
    summary, fused, for_hook, in_python = notes_of(model).splitlines()
    assert "by regions" in summary and "hooked.<locals>.before" in summary
    assert "down_blocks.0.attentions.0," in for_hook and "hooked.<locals>.before" in for_hook
    assert "up_blocks.* (2)" in fused and "transformer_blocks.0.attn1" in fused
    assert "transformer_blocks.0.attn2" in in_python and "Counting.__call__" in in_python


def test_the_model_is_whole_again_when_the_cause_has_gone():
    model = compilefast.compile(unet(), strict=True)
    with torch.no_grad():
        expected = step(model)
        with model.down_blocks[0].resnets[0].norm1.register_forward_hook(lambda *_: None):
            step(model)
        compiles = compilefast.stats(model).compiles
        assert torch.equal(step(model), expected)
    assert compilefast.stats(model).compiles == compiles and not notes_of(model)


def test_a_hook_for_one_of_a_steps_calls_costs_no_further_captures(device_with_graphs):
    model, captures = compilefast.compile(unet().to(device_with_graphs), strict=True), []
    arguments = torch.ones(1, 4, 4, 4, device=model.device), 5, torch.ones(1, 3, 8, device=model.device)
    for _ in range(6):
        with torch.no_grad():
            model(*arguments)
            with model.conv_in.register_forward_hook(lambda *_: None):
                model(*arguments)
        captures.append(compilefast.stats(model).captures)
    assert len(set(captures)) == 1


def test_regions_that_are_gone_hold_no_memory(monkeypatch):
    pretend_graphs.install(monkeypatch)
    model, counts = compilefast.compile(unet()), []
    model.set_attn_processor(Counting())
    for _ in range(4):
        model.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
        with torch.no_grad():
            step(model.eval())
        model.unload_lora()
        model._hf_peft_config_loaded = False
        gc.collect()
        counts.append(sum(type(each) is Execution for each in gc.get_objects()))
    assert counts[-1] == counts[1]


@pytest.mark.parametrize("place", ["", "down_blocks.0"])
def test_a_forward_that_is_kept_but_never_called_is_no_region(place):
    model = compilefast.compile(unet())
    layer = model.get_submodule(place)
    layer._original_forward = layer.forward
    layer.forward = lambda *args, **kwargs: type(layer).forward(layer, *args, **kwargs)
    with torch.no_grad():
        step(model)
    assert compilefast.stats(model).fast_calls == 1 and "down_blocks." in notes_of(model).splitlines()[1]
    assert "down_blocks.0.resnets.0" in notes_of(model) or not place


def test_a_hook_that_comes_inside_a_region_splits_it():
    def story(accelerate):
        model, seen = accelerate(unet()), []
        hooked(model.conv_in, seen)
        yield step(model)
        hooked(model.up_blocks[0].resnets[1].conv2, seen)
        yield step(model), step(model), seen

    assert tell(story).fast_calls == 3


def test_nothing_of_ours_stays_on_the_layers_even_after_an_error():
    def fail(*_):
        raise KeyError("the user's own")

    model = compilefast.compile(unet())
    before = [set(vars(layer)) for layer in model.modules()]
    with model.up_blocks[1].resnets[0].register_forward_hook(fail), torch.no_grad(), pytest.raises(KeyError):
        step(model)
    assert [set(vars(layer)) for layer in model.modules()] == before
    assert not compilefast.stats(model).fallbacks
    with torch.no_grad():
        assert not differences(step(pickle.loads(pickle.dumps(model))), step(model))


def test_a_hook_may_patch_a_region_in_the_middle_of_a_call():
    def story(accelerate):
        model, seen = accelerate(unet()), []

        def patch(*_):
            wrapped(model.up_blocks[0], seen)
            handle.remove()

        handle = model.conv_in.register_forward_hook(patch)
        yield step(model), step(model), step(model), seen

    assert tell(story).fast_calls == 3


def test_a_hook_may_call_the_model_again_as_a_part_of_its_call():
    def story(accelerate):
        model, inner = accelerate(unet(), strict=True), []

        def once(*_):
            handle.remove()
            inner.append(step(model))

        handle = model.down_blocks[0].resnets[0].conv1.register_forward_hook(once)
        yield step(model), step(model), inner

    stats = tell(story)
    assert stats.calls == stats.fast_calls == 2


def test_what_a_hook_keeps_is_not_overwritten_later(device_with_graphs):
    kept = {}
    for name, pipe in (
        ("eager", deepened("flux", device_with_graphs)),
        ("fast", compilefast.compile(deepened("flux", device_with_graphs))),
    ):
        kept[name] = seen = []
        for block in pipe.transformer.single_transformer_blocks:
            block.register_forward_hook(lambda module, args, output, seen=seen: seen.append(output))
        latents(pipe, "flux", 3)
    assert len(kept["fast"]) == 12 and not differences(kept["fast"], kept["eager"])


@pytest.mark.slow
def test_blocks_that_are_alike_share_one_program(device_with_graphs):
    compiles = []
    for count in (2, 6):
        eager, fast = (deepened("flux", device_with_graphs, count) for _ in range(2))
        compilefast.compile(fast).transformer.proj_out.register_forward_hook(lambda *_: None)
        for prompt in ("a fox", "a tram"):
            assert distance(latents(fast, "flux", 3, prompt), latents(eager, "flux", 3, prompt)) < TOLERANCE
        assert_all_fast(fast.transformer)
        compiles.append(compilefast.stats(fast.transformer).compiles)
    assert compiles[0] == compiles[1]


def test_threads_take_turns_at_a_model_that_is_split():
    model, results = compilefast.compile(unet(), strict=True), []
    model.down_blocks[0].resnets[0].norm1.register_forward_hook(lambda *_: None)

    @torch.no_grad()
    def work():
        results.extend(step(model) for _ in range(5))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 15 and all(torch.equal(each, results[0]) for each in results)


def test_a_call_is_not_counted_as_fast_for_a_few_small_regions():
    model = compilefast.compile(unet())
    for name, layer in model.named_modules():
        if not name.startswith("time_embedding"):
            layer.register_forward_hook(lambda *_: None)
    with torch.no_grad():
        step(model)
    assert compilefast.stats(model).fast_calls == 0 and "fused: time_embedding" in notes_of(model)


def test_gradients_flow_through_a_model_with_hooks():
    def story(accelerate):
        model = accelerate(unet())
        model.conv_in.register_forward_hook(lambda *_: None)
        with torch.enable_grad():
            yield torch.autograd.grad(step(model).sum(), model.conv_in.weight)

    assert list(tell(story).fallbacks) == ["gradients are needed (call it under torch.no_grad())"]
