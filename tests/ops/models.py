"""The published models on the meta device, where their ops launch what they would for a real image.

Blocks that are alike launch alike, so the deep stacks are cut to one or two.
"""

import functools

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from compilefast.bench.models.components import build_component
from compilefast.graph.record import record
from compilefast.options import Options
from compilefast.runtime.program import build_program

SIDES = {"sd15": 512, "sdxl": 1024, "flux": 1024}
_SHALLOW = {
    "unet-sdxl": {"transformer_layers_per_block": 2},
    "clip-l": {"num_hidden_layers": 2},
    "clip-g": {"num_hidden_layers": 2},
    "flux": {"num_layers": 2, "num_single_layers": 2},
}


def run_image(model, side=None, precision="native"):
    """One step and one decode. The text encoders of SD1.5 and SDXL run too."""
    latent = (side or SIDES[model]) // 8
    if model == "flux":
        _run("flux", torch.bfloat16, _flux_arguments((latent // 2) ** 2), precision, in_loop=True)
        _run("vae-flux", torch.bfloat16, {"sample": _empty(1, 16, latent, latent, dtype=torch.bfloat16)})
        return
    for encoder in ("clip-l", "clip-g") if model == "sdxl" else ("clip-l",):
        _run(encoder, torch.float16, {"input_ids": _empty(1, 77, dtype=torch.int64)})
    _run(f"unet-{model}", torch.float16, _unet_arguments(model, latent), precision, in_loop=True)
    _run("vae", torch.float16, {"sample": _empty(1, 4, latent, latent)})


def _empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def _unet_arguments(model, latent):
    pooled = {"text_embeds": _empty(2, 1280), "time_ids": _empty(2, 6)}
    return {
        "sample": _empty(2, 4, latent, latent),
        "timestep": _empty(dtype=torch.float32),
        "encoder_hidden_states": _empty(2, 77, 2048 if model == "sdxl" else 768),
        "added_cond_kwargs": pooled if model == "sdxl" else None,
    }


def _flux_arguments(tokens):
    shapes = {
        "hidden_states": (1, tokens, 64),
        "timestep": (1,),
        "encoder_hidden_states": (1, 512, 4096),
        "pooled_projections": (1, 768),
        "guidance": (1,),
        "img_ids": (tokens, 3),
        "txt_ids": (512, 3),
    }
    return {name: _empty(*shape, dtype=torch.bfloat16) for name, shape in shapes.items()}


@functools.cache
def _module(name, dtype):
    module = build_component(name, "meta", dtype, **_SHALLOW.get(name, {}))
    return module.decoder if name.startswith("vae") else module


def _run(name, dtype, arguments, precision="native", in_loop=False):
    """In a loop, all but the first two arguments are conditioning."""
    module = _module(name, dtype)
    weights, (leaves, structure) = [*module.parameters(), *module.buffers()], tree_flatten(arguments)
    inputs = list(filter(torch.is_tensor, leaves))

    def function(*tensors):
        given = iter(tensors)
        return module(
            **tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        )[0]

    with torch.no_grad():
        recording, conditioning = record(function, weights, inputs), range(2, len(inputs)) if in_loop else ()
        program = build_program(
            recording, weights, inputs, conditioning, Options(precision=precision), in_loop
        )
        slots = [_empty(*slot.shape, dtype=slot.dtype) for slot in program.stages.slots]
        program.stages.run([*weights, *inputs, *program.constants, *slots])
