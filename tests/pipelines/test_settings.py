"""Settings that live in arguments, attributes, processors and hooks."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0, XFormersAttnProcessor
from torch import nn

import compilefast
from compilefast.bench.models import call_kwargs
from tests.pipelines.twins import image, tiny

pytestmark = pytest.mark.slow


def test_controlnet_scale_and_window_compile_nothing(twins):
    pair = twins("controlnet")
    pair.check()
    before = pair.stats
    scales = [{"controlnet_conditioning_scale": scale} for scale in (0.3, 0.0, 1.7)]
    pair.check_changes(*scales, {"control_guidance_end": 0.4})
    assert (pair.stats.compiles, pair.stats.captures) == (
        before.compiles,
        before.captures,
    ) or not pair.is_fused
    assert ("fold_scale" in pair.stats.rewrites) == pair.is_fused


def test_controlnet_image_and_guess_mode(twins):
    other = call_kwargs("controlnet", tiny=True, seed=1)["image"]
    guess = {"guess_mode": True}
    twins("controlnet").check_changes({"image": other}, guess, guess | {"controlnet_conditioning_scale": 0.4})


@pytest.mark.parametrize("second", [copy.deepcopy, lambda net: net], ids=["two", "one listed twice"])
def test_several_controlnets(twins, second):
    def with_two(pipe):
        nets = [pipe.controlnet, second(pipe.controlnet)]
        return type(pipe)(**pipe.components | {"controlnet": nets}, requires_safety_checker=False)

    images = [call_kwargs("controlnet", tiny=True, seed=seed)["image"] for seed in (1, 2)]
    scales = [{"controlnet_conditioning_scale": pair} for pair in ([1.0, 0.2], [0.2, 1.0])]
    twins("controlnet", convert=with_two).check_changes(*scales, image=images)


def test_freeu(twins):
    def freeu(b1):
        return lambda pipe: pipe.enable_freeu(s1=0.9, s2=0.2, b1=b1, b2=1.4)

    twins("sd15").check_changes(freeu(1.2), freeu(1.6), undo=lambda pipe: pipe.disable_freeu())


def test_circular_padding(twins):
    def padding(mode):
        def change(pipe):
            for layer in (*pipe.unet.modules(), *pipe.vae.modules()):
                if isinstance(layer, nn.Conv2d):
                    layer.padding_mode = mode

        return change

    twins("sd15").check_changes(padding("circular"), undo=padding("zeros"))


def test_fused_qkv_projections(twins):
    twins("sd15").check_same(lambda pipe: pipe.fuse_qkv_projections())


def test_xformers_processors_are_read_as_attention(twins):
    pair = twins("sd15")
    pair.fast.unet.set_attn_processor(XFormersAttnProcessor())
    pair.check()
    assert {type(processor) for processor in pair.fast.unet.attn_processors.values()} == {
        XFormersAttnProcessor
    }


@pytest.mark.gpu
def test_with_xformers_itself(request):
    pytest.importorskip("xformers.ops")
    exact, eager, fast = tiny("sd15", "cuda"), *(tiny("sd15", "cuda").to(torch.float16) for _ in range(2))
    compilefast.compile(fast, strict=True, engine=request.config.getoption("--engine"))
    for pipe in (eager, fast):
        pipe.enable_xformers_memory_efficient_attention()
    latents = torch.randn(1, 4, 8, 8, device="cuda").half()
    truth, expected, actual = (image(pipe, latents=latents.to(pipe.dtype)) for pipe in (exact, eager, fast))
    assert (actual - truth).norm() <= 2 * (expected - truth).norm()


def test_vae_slicing(twins):
    twins("sd15").check_same(lambda pipe: pipe.vae.enable_slicing(), num_images_per_prompt=2)


def test_vae_tiling(twins):
    def tile(pipe):
        pipe.vae.enable_tiling()
        pipe.vae.tile_sample_min_size, pipe.vae.tile_latent_min_size = 32, 4

    twins("sd15").check_changes(tile, undo=lambda pipe: pipe.vae.disable_tiling())


def edit_in_place(pipe, step, timestep, tensors):
    tensors["prompt_embeds"].mul_(0.5)
    return tensors


def replace(pipe, step, timestep, tensors):
    return {"prompt_embeds": -tensors["prompt_embeds"]}


def drop_guidance(pipe, step, timestep, tensors):
    pipe._guidance_scale = 0.0
    return {"prompt_embeds": tensors["prompt_embeds"][-1:]}


@pytest.mark.parametrize("callback", [edit_in_place, replace, drop_guidance])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_callbacks_that_change_the_embeddings(twins, callback, mode):
    change = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    twins("sd15").check_changes(change, run=mode()(image))


def test_a_user_hook_runs_on_every_step(twins):
    pair, calls, handles = twins("sd15"), [], []

    def hook(module, inputs, output):
        calls.append(module)
        return output * 0.5

    def remove(pipe):
        handles.pop().remove()

    def add(pipe):
        handles.append(pipe.unet.mid_block.register_forward_hook(hook))

    pair.check_changes(add, undo=remove)
    assert calls.count(pair.fast.unet.mid_block) == 3


def test_a_global_hook_falls_back(twins):
    pair = twins("sd15")
    pair.check()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        pair.check(falls_back="global forward hook")


class HalvingProcessor(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) / 2


def test_a_custom_attention_processor(twins):
    def use(kind):
        return lambda pipe: pipe.unet.set_attn_processor(kind())

    twins("sd15").check_changes(use(HalvingProcessor), undo=use(AttnProcessor2_0))


def test_a_patched_class(twins):
    monkeypatch = pytest.MonkeyPatch()

    def patch(pipe):
        monkeypatch.setattr(diffusers.models.activations.GEGLU, "gelu", lambda self, gate: gate.tanh())

    twins("sd15").check_changes(patch, undo=lambda pipe: monkeypatch.undo(), falls_back="custom Python code")


def test_attention_slicing(twins):
    twins("sd15").check_same(lambda pipe: pipe.enable_attention_slicing())


def test_gradients(twins):
    pair = twins("sd15")
    inputs = torch.ones(1, 4, 8, 8, device=pair.device), 5, torch.ones(1, 77, 32, device=pair.device)

    def gradient(pipe, model):
        pipe.unet.requires_grad_(True)
        return torch.autograd.grad(pipe.unet(*inputs).sample.mean(), pipe.unet.conv_in.weight)[0]

    pair.check()
    assert pair.check(run=gradient, falls_back="gradients").abs().max() > 0
    assert compilefast.stats(pair.fast.unet).fast_calls == 3
