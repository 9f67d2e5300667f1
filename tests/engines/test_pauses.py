"""A region stops for a custom attention processor, which cannot tell, whatever it does."""

import functools
import logging
import re

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor2_0
from peft import LoraConfig

import compilefast
from compilefast.guard import snapshot
from compilefast.runtime.execution import Execution
from tests.engines.stories import tell, unet
from tests.pipelines.transformers import assert_all_fast, deepened, distance, latents, notes_of
from tests.pipelines.twins import TOLERANCE, image, tiny
from tests.runtime import pretend_graphs

PROMPT = torch.randn(1, 3, 8, generator=torch.Generator().manual_seed(2))


class Processor:
    """Keeps all that it sees. Its `trick` gets a turn after the call of that number."""

    def __init__(self, trick=None, at=None):
        self.seen, self.trick, self.at = [], trick, at

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, log=None):
        result = AttnProcessor2_0()(attn, hidden_states, encoder_hidden_states, attention_mask)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        self.seen.append((hidden_states, hidden_states.stride(), modes))
        if log is not None:
            log.append(len(self.seen))
        if len(self.seen) == self.at:
            changed = self.trick(attn, hidden_states, encoder_hidden_states, result)
            return result if changed is None else changed
        return result


def processed(processor, device="cpu", kind="attn2"):
    """Two such layers lie in its first block."""
    model = unet(layers_per_block=2).to(device)
    for name, layer in model.named_modules():
        if name.endswith(kind):
            layer.set_processor(processor)
    return model


def step(model, prompt=PROMPT, **more):
    sample = torch.randn(1, 4, 4, 4).to(model.device)
    return model(sample, 500, prompt.to(model.device), **more).sample


def first_block_is_fused(model):
    return "down_blocks.* (2)" in notes_of(model).splitlines()[1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_block_stays_whole_and_the_processor_sees_what_it_would(mode, device_with_graphs):
    def story(accelerate):
        processor = Processor()
        story.model = accelerate(processed(processor, device_with_graphs), strict=True)
        with mode():
            yield [step(story.model) for _ in range(3)], processor.seen

    assert tell(story).fast_calls == 3
    assert first_block_is_fused(story.model)
    assert "transformer_blocks.*.attn2 (2), since custom Python code" in notes_of(story.model)


def test_the_work_between_two_processors_is_one_graph(monkeypatch):
    pretend_graphs.install(monkeypatch)
    model, launched = compilefast.compile(processed(Processor())), []
    with torch.no_grad():
        step(model)
        launch = Execution._launch
        monkeypatch.setattr(Execution, "_launch", lambda *args: launched.append(args[1:]) or launch(*args))
        step(model)
    assert all(tensors is None for tensors, _ in launched)
    assert [segment.label.piece for _, segment in launched if segment.label.piece] == [1, 2, 3, 4]


def test_the_processor_gets_the_callers_own_prompt():
    prompts = []
    model = compilefast.compile(processed(Processor(lambda *args: prompts.append(args[2]), at=3)))
    with torch.no_grad():
        step(model), step(model)
    assert prompts[0] is PROMPT and first_block_is_fused(model)


def test_one_seed_gives_one_image_from_the_first(device_with_graphs):
    pipe = compilefast.compile(tiny("sd15", device_with_graphs), strict=True)
    pipe.unet.set_attn_processor(Processor())
    assert torch.equal(image(pipe), image(pipe))
    assert compilefast.stats(pipe.unet).rewrites and "attentions" not in notes_of(pipe.unet).splitlines()[1]


def rescale(model):
    for resnet in model.down_blocks[0].resnets:
        resnet.output_scale_factor *= 2


def hook_both_resnets(model):
    for resnet in model.down_blocks[0].resnets:
        resnet.register_forward_hook(lambda _, __, output: output * 2)


def swap_processors(model):
    model.set_attn_processor(Processor())


def rescale_lora(model):
    model.set_adapters("default", 0.25)


def write_to_a_later_weight(model):
    model.down_blocks[0].downsamplers[0].conv.weight.mul_(2)


def move_a_later_weight(model):
    weight = model.down_blocks[0].downsamplers[0].conv.weight
    weight.data = weight.data * 2


@pytest.mark.parametrize("at", [1, pytest.param(4, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "change",
    [rescale, hook_both_resnets, swap_processors, rescale_lora, write_to_a_later_weight, move_a_later_weight],
)
def test_a_change_of_the_model_counts_from_that_layer_on(change, at, device_with_graphs):
    def story(accelerate):
        processor = Processor(lambda *_: change(model), at)
        model = processed(processor, device_with_graphs)
        if change is rescale_lora:
            model.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
        accelerate(model.eval(), strict=True)
        yield [step(model) for _ in range(3)], processor.seen

    assert tell(story).fast_calls == 3


def write_to_input(attn, hidden_states, prompt, result):
    return hidden_states.mul_(2)


def write_to_prompt(attn, hidden_states, prompt, result):
    prompt.mul_(2)


def keep_on_the_layer(attn, hidden_states, prompt, result):
    attn.latest = result


def write_to_own_weight(attn, hidden_states, prompt, result):
    attn.to_q.weight.mul_(2)


def give_another_shape(attn, hidden_states, prompt, result):
    return result[:, :1]


@pytest.mark.parametrize("kind", ["attn2", "0.transformer_blocks.0.attn2"])
@pytest.mark.parametrize(
    "trick", [write_to_input, write_to_prompt, keep_on_the_layer, write_to_own_weight, give_another_shape]
)
def test_a_processor_may_do_more_than_compute(trick, kind, device_with_graphs, caplog):
    def story(accelerate):
        processor, prompt = Processor(trick, at=2), PROMPT.to(device_with_graphs, copy=True)
        model = accelerate(processed(processor, device_with_graphs, kind), strict=True)
        yield [step(model, prompt) for _ in range(3)], processor.seen, prompt

    assert tell(story).fast_calls == 3
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_result_may_be_overwritten_by_the_next_layers_processor():
    class Reusing(Processor):
        buffer = None

        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            result = super().__call__(attn, hidden_states, encoder_hidden_states)
            self.buffer = result if self.buffer is None else self.buffer.copy_(result)
            return self.buffer

    def story(accelerate):
        model = accelerate(processed(Reusing(keep_on_the_layer, at=4)))
        yield [step(model) for _ in range(2)]

    tell(story)


def test_a_write_to_an_earlier_layers_weight_is_reported():
    def write(*_):
        model.down_blocks[0].resnets[0].conv1.weight.mul_(2)

    model = compilefast.compile(processed(Processor(write, at=1)))
    with torch.no_grad():
        step(model)
    assert "wrote to another layer's weights" in notes_of(model)


def test_the_processors_error_is_the_callers_and_it_is_not_called_again():
    def fail(*_):
        raise RuntimeError("the user's own")

    def story(accelerate):
        processor = Processor(fail, at=2)
        model = accelerate(processed(processor), strict=True)
        with pytest.raises(RuntimeError, match="user's own"):
            step(model)
        yield step(model), processor.seen

    assert not tell(story).fallbacks


def test_our_own_failure_after_a_pause_calls_no_processor_twice(monkeypatch):
    launch = Execution._launch

    def failing(execution, tensors, segment):
        if segment.label.piece == 2:
            raise RuntimeError("a kernel failed")
        return launch(execution, tensors, segment)

    def story(accelerate):
        processor = Processor()
        yield step(accelerate(processed(processor))), processor.seen

    monkeypatch.setattr(Execution, "_launch", failing)
    assert list(tell(story).fallbacks) == ["RuntimeError: a kernel failed"]


def test_a_processor_may_call_the_model_again(device_with_graphs):
    def story(accelerate):
        inner = []
        processor = Processor(lambda *_: inner.append(step(model)), at=3)
        model = accelerate(processed(processor, device_with_graphs))
        yield step(model), step(model), inner, processor.seen

    tell(story)


def test_other_custom_code_does_not_run_in_a_rehearsal(monkeypatch):
    gelu, calls = F.gelu, []

    def counted(*args, **kwargs):
        calls.append(None)
        return gelu(*args, **kwargs)

    def story(accelerate):
        calls.clear()
        processor = Processor()
        model = accelerate(processed(processor))
        yield step(model), step(model), len(calls), processor.seen

    monkeypatch.setattr(F, "gelu", counted)
    tell(story)


def test_what_a_rehearsal_leaves_on_the_module_is_taken_back(monkeypatch):
    """As a library's layer that counts its calls would."""
    monkeypatch.setattr("compilefast.guard.trust._OWN", ("tests.engines", "compilefast"))

    def forward(self, x):
        self.calls += 1
        return x * self.calls

    def story(accelerate):
        model = processed(Processor())
        layer = model.down_blocks[0].attentions[0].transformer_blocks[0].norm3
        layer.__class__, layer.calls = type("Counting", (type(layer),), {"forward": forward}), 0
        yield step(accelerate(model)), step(model), layer.calls

    tell(story)


@pytest.mark.parametrize("unusual", ["a list", "autocast", "trust", "too many"])
def test_what_a_pause_cannot_stand_for_splits_the_block(unusual, monkeypatch):
    def story(accelerate):
        processor, log = Processor(), []
        options = {"trust": [rescale]} if unusual == "trust" else {}
        story.model = accelerate(processed(processor, kind=("attn1", "attn2")), **options)
        more = {"cross_attention_kwargs": {"log": log}} if unusual == "a list" else {}
        with torch.autocast("cpu", enabled=unusual == "autocast"):
            yield step(story.model, **more).isfinite().all(), log, [each[1:] for each in processor.seen]

    monkeypatch.setattr(snapshot, "_MOST_PAUSES", 3 if unusual == "too many" else 20)
    assert tell(story).fast_calls == 1 and not first_block_is_fused(story.model)


def test_a_lora_scale_of_the_call_reaches_the_processors_layers():
    def story(accelerate):
        model = processed(Processor())
        model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
        story.model = accelerate(model.eval(), strict=True)
        yield [step(model, cross_attention_kwargs={"scale": scale}) for scale in (0.5, 2.0)]

    tell(story)
    assert first_block_is_fused(story.model)


def with_own_processors(pipe):
    """Each is a subclass of the one that its layer had. Returns the list of their calls."""
    calls = []
    for layer in (*pipe.transformer.modules(), *pipe.vae.modules()):
        if (kind := type(getattr(layer, "processor", None))) is not type(None):

            @functools.wraps(kind.__call__)
            def counted(self, *args, call=kind.__call__, **kwargs):
                calls.append(None)
                return call(self, *args, **kwargs)

            layer.processor.__class__ = type("Own", (kind,), {"__call__": counted})
    return calls


@pytest.mark.parametrize(
    "name",
    [
        "flux",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("sd35-medium", "pixart", "wan", "qwen-image", "z-image")
        ),
    ],
)
def test_transformers(name, device_with_graphs):
    eager, fast = (deepened(name, device_with_graphs) for _ in range(2))
    expected, found = with_own_processors(eager), with_own_processors(compilefast.compile(fast))
    for prompt in ("a fox", "a tram"):
        assert distance(latents(fast, name, 2, prompt), latents(eager, name, 2, prompt)) < TOLERANCE
    assert len(found) == len(expected) > 0
    assert_all_fast(fast.transformer)
    if name not in ("sd35-medium", "qwen-image"):  # each of their blocks has joint attention
        assert re.search(r"(blocks|layers)\.\* \(", notes_of(fast.transformer).splitlines()[1])
