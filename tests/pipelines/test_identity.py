"""A compiled pipeline is still the user's pipeline."""

import copy
import gc
import inspect
import io
import weakref

import diffusers
import pytest
import safetensors.torch
import torch

import compilefast
from tests.pipelines.twins import TOLERANCE, VISIBLE, distance, image, tiny


def test_class_signature_and_keys(twins):
    pair = twins("sd15")
    pair.check()
    for name in ("unet", "vae", "text_encoder"):
        eager, fast = getattr(pair.eager, name), getattr(pair.fast, name)
        assert type(fast) is type(eager)
        assert inspect.signature(fast.forward) == inspect.signature(eager.forward)
        assert list(fast.state_dict()) == list(eager.state_dict())


def test_saving(twins, tmp_path):
    pair = twins("sd15")
    expected = pair.check()
    assert safetensors.torch.save(pair.fast.vae.state_dict()) == safetensors.torch.save(
        pair.eager.vae.state_dict()
    )
    pair.check()
    pair.fast.save_pretrained(tmp_path)
    loaded = diffusers.StableDiffusionPipeline.from_pretrained(tmp_path).to(pair.device)
    assert distance(image(loaded), expected) < TOLERANCE
    pair.check()


def pickled(module):
    torch.save(module, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.slow
def test_a_copy_is_compiled_and_has_its_own_weights(twins, duplicate):
    pair = twins("sd15")
    first, original = pair.check(), pair.fast.unet
    pair.apply(lambda pipe: setattr(pipe, "unet", duplicate(pipe.unet)))
    pair.apply(lambda pipe: pipe.unet.conv_out.weight.neg_())
    assert distance(pair.check(), first) > VISIBLE
    assert compilefast.stats(pair.fast.unet).fast_calls == 3
    pair.fast.unet = original
    assert distance(image(pair.fast), first) < TOLERANCE


def test_compiling_twice_keeps_the_work_unless_options_differ(device):
    pipe = compilefast.compile(tiny("sd15", device))
    first = image(pipe)
    assert compilefast.stats(compilefast.compile(pipe)).compiles == 3
    assert compilefast.stats(compilefast.compile(pipe, cuda_graphs=False)).compiles == 0
    assert torch.equal(image(pipe), first)


def test_restore(twins):
    pair = twins("sdxl")
    expected = pair.check()
    assert compilefast.restore(pair.fast) is pair.fast
    for name in ("unet", "vae"):
        eager, restored = getattr(pair.eager, name), getattr(pair.fast, name)
        assert [p.stride() for p in restored.parameters()] == [p.stride() for p in eager.parameters()]
        assert [list(vars(m)) for m in restored.modules()] == [list(vars(m)) for m in eager.modules()]
        assert not any(m._state_dict_pre_hooks for m in restored.modules())
    assert torch.equal(image(pair.fast, "sdxl"), expected)
    assert pair.stats.calls == 0


@pytest.mark.parametrize("model", ["sd15", "controlnet"])
@pytest.mark.slow
def test_deleting_the_pipeline_frees_it_without_a_collection(device, model):
    pipe = compilefast.compile(tiny(model, device))
    image(pipe, model)
    gc.collect()
    weights = [
        weakref.ref(next(part.parameters())) for part in (pipe.unet, pipe.vae.decoder, pipe.text_encoder)
    ]
    del pipe
    assert [weight() for weight in weights] == [None] * 3


def test_returned_tensors_never_change_and_are_ordinary(twins):
    pair = twins("sd15")
    context = torch.ones(1, 77, 32, device=pair.device)
    with torch.no_grad():
        outputs = [
            pair.fast.unet(context.new_ones(1, 4, 8, 8), t, context).sample for t in (1, 300, 600, 900)
        ]
        expected = [
            pair.eager.unet(context.new_ones(1, 4, 8, 8), t, context).sample for t in (1, 300, 600, 900)
        ]
    assert max(map(distance, outputs, expected)) < TOLERANCE < distance(outputs[0], outputs[1])
    assert all(output.is_contiguous() and not output.is_inference() for output in outputs)
    assert pair.stats.compiles == 1


def test_one_seed_gives_one_image_and_no_random_numbers_are_used(twins):
    pair = twins("controlnet")
    state = torch.get_rng_state()
    first = image(pair.fast, "controlnet")
    compilefast.warmup(pair.fast, sizes=[(40, 48)])
    assert torch.equal(image(pair.fast, "controlnet"), first)
    assert torch.equal(torch.get_rng_state(), state)
