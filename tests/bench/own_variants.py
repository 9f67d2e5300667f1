"""A user's variants, most of them faulty in one way."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from compilefast.bench.worker import recipes


def wrong_kernel(pipe):
    """A GroupNorm that drops its bias: the images stay finite and plausible."""
    import compilefast

    real = torch.nn.functional.group_norm
    torch.nn.functional.group_norm = lambda x, groups, weight, _bias, eps: real(x, groups, weight, None, eps)
    return compilefast.compile(pipe)


def crashes(pipe):
    os.abort()


def out_of_memory_once(pipe):
    marker = Path(os.environ["VARIANT_SCRATCH"], "tried")
    if not marker.exists():
        marker.touch()
        raise torch.OutOfMemoryError("CUDA out of memory")


def writes_down_its_cache(pipe):
    cache = Path(os.environ["TRITON_CACHE_DIR"])
    with Path(os.environ["VARIANT_SCRATCH"], "caches").open("a") as log:
        print(cache.exists(), file=log)
    cache.mkdir(exist_ok=True)


def hangs_with_a_child(pipe):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    Path(os.environ["VARIANT_SCRATCH"], "draft").write_text(f"{os.getpid()} {child.pid}")
    Path(os.environ["VARIANT_SCRATCH"], "draft").rename(Path(os.environ["VARIANT_SCRATCH"], "pids"))
    time.sleep(120)


def compiles_at_every_prompt(pipe):
    add_length = torch.compile(lambda x, text: x + len(text), backend="eager")
    encode = pipe.encode_prompt

    def encode_prompt(prompt, *args, **kwargs):
        add_length(torch.ones(1), prompt)
        return encode(prompt, *args, **kwargs)

    pipe.encode_prompt = encode_prompt


def overflows_after_warm_up(pipe):
    encode = pipe.encode_prompt

    def encode_prompt(prompt, *args, **kwargs):
        embeddings, negative = encode(prompt, *args, **kwargs)
        return embeddings * (1 if prompt == "first" else float("inf")), negative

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
