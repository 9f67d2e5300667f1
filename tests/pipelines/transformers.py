"""The harness's tiny transformer pipelines, each with an eager twin."""

import copy

import torch

import compilefast
from compilefast.api import component_reports
from compilefast.bench.models import call_kwargs
from tests.pipelines.twins import tiny

FAMILIES = "flux", "sd35-medium", "pixart", "wan", "qwen-image", "z-image"


def deepened(model, device, blocks=4):
    """With that many blocks in each stack, all with weights of their own."""
    pipe = tiny(model, device)
    torch.manual_seed(0)
    for stack in pipe.transformer.children():
        while isinstance(stack, torch.nn.ModuleList) and len(stack) < blocks:
            block = copy.deepcopy(stack[0])
            for weight in block.parameters():
                weight.data.mul_(1 + 0.3 * torch.randn(weight.shape).to(device))
            stack.insert(1, block)
    return pipe


def latents(pipe, model, steps=4, prompt="a fox", **changes):
    arguments = call_kwargs(model, tiny=True, steps=steps, prompt=prompt, device=pipe._execution_device)
    return pipe(**arguments | {"output_type": "latent"} | changes, return_dict=False)[0]


def distance(found, expected):
    """Relative, since PixArt's latents are in the hundreds."""
    return ((found - expected).abs().max() / expected.square().mean().sqrt()).item()


def notes_of(module):
    (report,) = component_reports(module)
    return "\n".join(report.notes)


def assert_all_fast(module, since=None):
    before, now = since or compilefast.Stats(), compilefast.stats(module)
    assert now.fast_calls - before.fast_calls == now.calls - before.calls > 0, now.fallbacks
