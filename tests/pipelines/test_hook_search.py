"""diffusers' searches for offloading hooks are shorter, and find what they always did."""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from diffusers.hooks import apply_group_offloading
from diffusers.utils.torch_utils import get_module_execution_device
from torch import nn

import compilefast
from compilefast.bench import models
from compilefast.pipelines import hook_search


class Seen(Exception):
    pass


@pytest.fixture
def pipe():
    return compilefast.compile(models.build("sd15", tiny=True))


def before_the_loop(pipe, look):
    """What `look` gives within a call of the pipeline, which ends there."""

    def encode_prompt(*_, **__):
        raise Seen(look())

    pipe.encode_prompt = encode_prompt
    try:
        pipe(**models.call_kwargs("sd15", tiny=True))
    except Seen as seen:
        return seen.args[0]
    finally:
        del pipe.encode_prompt


def test_no_layer_is_asked_unless_it_is_disabled(pipe, monkeypatch):
    missed, look_up = [], nn.Module.__getattr__
    monkeypatch.setattr(
        nn.Module, "__getattr__", lambda self, name: missed.append(name) or look_up(self, name)
    )

    def misses():
        missed.clear()
        assert pipe._execution_device == get_module_execution_device(pipe.text_encoder) == torch.device("cpu")
        return missed.count("_diffusers_hook") + missed.count("_hf_hook")

    assert before_the_loop(pipe, misses) < 20
    assert before_the_loop(compilefast.compile(pipe, disable=["hook_search"]), misses) > 300


def test_a_hook_on_one_inner_layer_is_found(pipe):
    meta, second = torch.device("meta"), torch.device("cpu", 1)

    def devices():
        add_hook_to_module(list(pipe.text_encoder.modules())[-2], AlignDevicesHook(execution_device=meta))
        apply_group_offloading(pipe.unet.up_blocks[-1].resnets[0], second, offload_type="leaf_level")
        return get_module_execution_device(pipe.text_encoder), pipe.unet.device, pipe._execution_device

    assert before_the_loop(pipe, devices) == (meta, second, second)


@pytest.fixture
def used_pipe(pipe):
    """Its components have been recorded, and what was found on them is kept."""
    for _ in range(2):
        pipe(**models.call_kwargs("sd15", tiny=True, steps=1))
    return pipe


def test_layers_that_nobody_has_written_to_are_not_listed_again(used_pipe, monkeypatch):
    listed, tables = [], hook_search._tables_of_layers
    monkeypatch.setattr(hook_search, "_tables_of_layers", lambda m: listed.append(m) or tables(m))
    before_the_loop(used_pipe, lambda: used_pipe.unet.device)
    assert used_pipe.unet not in listed
    used_pipe.unet.mid_block.remark = 1
    for _ in range(4):
        before_the_loop(used_pipe, lambda: used_pipe.unet.device)
    assert listed.count(used_pipe.unet) == 2  # at once, and then to be kept


@pytest.mark.parametrize("place", ["on a layer", "in a new layer", "below a leaf", "in a new block"])
def test_a_hook_that_comes_after_some_images_is_found(used_pipe, place):
    unet, second = used_pipe.unet, torch.device("cpu", 1)
    layer = unet.mid_block.resnets[0] if place == "on a layer" else nn.Sequential(nn.Linear(1, 1))
    apply_group_offloading(layer, second, offload_type="leaf_level")
    if place != "on a layer":
        owners = {"in a new layer": unet.mid_block, "below a leaf": unet.conv_in, "in a new block": unet}
        owners[place].extra = layer
    assert before_the_loop(used_pipe, lambda: unet.device) == second


def test_other_callers_get_every_layer(pipe):
    assert before_the_loop(pipe, lambda: list(pipe.unet.modules())) == list(pipe.unet.modules())


def test_the_components_are_as_before_in_the_loop_and_after_an_error(pipe):
    def is_shortened():
        return "modules" in vars(pipe.vae)

    assert before_the_loop(pipe, is_shortened) and not is_shortened()
    seen = []
    arguments = models.call_kwargs("sd15", tiny=True, steps=1)
    pipe(**arguments, callback_on_step_end=lambda *_: seen.append(is_shortened()) or {})
    assert seen == [False] and "check_inputs" not in vars(compilefast.restore(pipe))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.modules = 2.0

    def forward(self, x):
        return x * self.modules


@torch.no_grad()
def test_a_layers_own_attribute_of_that_name_is_guarded():
    model = compilefast.compile(nn.Sequential(Scaled()), trust=[Scaled], strict=True)
    assert model(torch.ones(1)) == 2
    model[0].modules = 3.0
    assert model(torch.ones(1)) == 3
