"""A user's variants, most of them faulty in one way."""

import accelerate
import diffusers
import torch

from compilefast.bench.running import prompts
from compilefast.bench.worker import recipes


def wrong_kernel(pipe):
    """A GroupNorm that drops its bias: the images stay finite and plausible."""
    real = torch.nn.functional.group_norm
    torch.nn.functional.group_norm = lambda x, groups, weight, _bias, eps: real(x, groups, weight, None, eps)


def _after_postprocessing(pipe, change):
    postprocess = pipe.image_processor.postprocess
    pipe.image_processor.postprocess = lambda images, **options: change(postprocess, images, **options)


def black_images(pipe):
    _after_postprocessing(pipe, lambda process, images, **options: process(images * 0 - 1, **options))


def darker_images(pipe):
    _after_postprocessing(pipe, lambda process, images, **options: process(images - 0.1, **options))


def half_size_images(pipe):
    _after_postprocessing(pipe, lambda process, images, **options: process(images[..., ::2, ::2], **options))


def mirrors_pil_images(pipe):
    """Only the timed calls ask for those."""
    to_pil = pipe.image_processor.numpy_to_pil
    pipe.image_processor.numpy_to_pil = lambda images: to_pil(images[:, :, ::-1])


def keeps_its_timed_image(pipe):
    def call(**kwargs):
        if kwargs["generator"].initial_seed() > 1:
            kwargs |= {"generator": torch.manual_seed(1), "prompt": prompts.BUILT_IN[1]}
        return pipe(**kwargs)

    return call


def wraps_the_pipeline(pipe):
    return lambda **kwargs: pipe(**kwargs)


def halves_the_steps(pipe):
    return lambda num_inference_steps, **kwargs: pipe(num_inference_steps=num_inference_steps // 2, **kwargs)


def weaker_guidance(pipe):
    return lambda **kwargs: pipe(guidance_scale=5.0, **kwargs)


def reuses_every_second_output(pipe):
    """From the third step on, as caches do."""
    forward, outputs = pipe.unet.forward, []

    def cached(sample, timestep, **kwargs):
        step = pipe.scheduler.timesteps.tolist().index(timestep)
        if step < 2 or step % 2:
            outputs.append(forward(sample, timestep, **kwargs))
        return outputs[-1]

    pipe.unet.forward = cached


def errs_late(pipe):
    def shift(unet, args, output):
        return (output[0] + (0 if args[1] in pipe.scheduler.timesteps[:2] else 1),)

    pipe.unet.register_forward_hook(shift)


def compiles_at_every_prompt(pipe):
    torch.compiler.reset()  # or another test's prompts would be known
    add_length = torch.compile(lambda x, text: x + len(text), backend="eager")
    encode = pipe.encode_prompt

    def encode_prompt(prompt, *args, **kwargs):
        add_length(torch.ones(1), prompt)
        return encode(prompt, *args, **kwargs)

    pipe.encode_prompt = encode_prompt


def overflows_in_round_two(pipe):
    encode = pipe.encode_prompt

    def encode_prompt(prompt, *args, **kwargs):
        embeddings, negative = encode(prompt, *args, **kwargs)
        return embeddings * (float("inf") if prompt == prompts.BUILT_IN[2] else 1), negative

    pipe.encode_prompt = encode_prompt


def stock_without_code_generation(pipe):
    real = torch.compile
    torch.compile = lambda function, mode, dynamic: real(function, backend="eager", dynamic=dynamic)
    try:
        recipes.with_torch_compile(pipe, "reduce-overhead")
    finally:
        torch.compile = real


def ignores_lora_switches(pipe):
    """The first adapter that is chosen stays on."""
    set_adapters, chosen = pipe.set_adapters, []

    def set_first(names, scales):
        chosen.append(names)
        set_adapters(chosen[0], scales)

    pipe.set_adapters = set_first


def keeps_its_first_size(pipe):
    """SDXL is told the image's size as conditioning, and this goes on telling it the first."""
    time_ids, made = pipe._get_add_time_ids, []

    def first_time_ids(*args, **kwargs):
        made.append(time_ids(*args, **kwargs))
        return made[0]

    pipe._get_add_time_ids = first_time_ids


def errs_after_its_first_step(pipe):
    """By too little to show in the latents, which the last step hardly moves."""

    def spoil(unet, args, output):
        return (output[0] * (1 if args[1] == pipe.scheduler.timesteps[0] else 1.001),)

    pipe.unet.register_forward_hook(spoil)


def caches_more(pipe):
    pipe.transformer.disable_cache()
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(100.0))


def caches_more_in_the_second_round(pipe):
    prepare_latents = pipe.prepare_latents

    def prepare(*args):
        if args[6].initial_seed() == 2:
            caches_more(pipe)
        return prepare_latents(*args)

    pipe.prepare_latents = prepare


def set_up_darker(pipe, device):
    darker_images(pipe)


def set_up_offload_by_layer(pipe, device):
    """As sequential offloading does, which takes no CPU for its device."""
    for module in (pipe.transformer, pipe.vae):
        accelerate.cpu_offload(module, torch.device(device))
