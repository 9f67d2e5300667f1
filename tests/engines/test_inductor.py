import subprocess
import sys

import pytest
import torch
import torch._inductor.config
from diffusers.models.autoencoders.vae import Decoder
from torch import nn

import compilefast
from tests.pipelines.twins import Twins, tiny

pytestmark = pytest.mark.slow


def test_outputs_are_right_and_safe_to_keep_and_the_config_is_scoped(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.SiLU(), nn.Conv2d(8, 4, 1)).to(device).eval()
    inputs = torch.randn(4, 2, 4, 8, 8, device=device)
    config = torch._inductor.config.get_config_copy()
    with torch.no_grad():
        expected = [model(x) for x in inputs]
        compilefast.compile(model, engine="inductor", strict=True)
        torch.testing.assert_close([model(x) for x in inputs], expected)
    stats = compilefast.stats(model)
    assert (stats.fast_calls, stats.compiles, stats.captures) == (4, 1, int(device == "cuda"))
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert torch._inductor.config.get_config_copy() == config


@pytest.fixture
def configs(monkeypatch):
    """Dynamo without Inductor's code generation, which takes minutes for a pipeline on the CPU."""
    seen = []

    def run_as_traced(graph, inputs, config):
        seen.append(config)
        return graph.forward

    monkeypatch.setattr("compilefast.torch_internals.inductor_compile", run_as_traced)
    return seen


def test_a_whole_pipeline(configs):
    pair = Twins(
        "controlnet", "cpu", engine="inductor", strict=True, inductor_config={"epilogue_fusion": False}
    )
    pair.check()
    compiles = pair.stats.compiles
    pair.check_changes({"controlnet_conditioning_scale": 0.3}, {"controlnet_conditioning_scale": 1.5})
    assert pair.stats.compiles == compiles == len(configs) >= 4
    assert all(config["layout_optimization"] and not config["epilogue_fusion"] for config in configs)


def test_a_later_image_runs_nothing_in_eager(configs, watched):
    pair = Twins("sd15", "cpu", engine="inductor", strict=True)
    pair.check()
    assert watched.count("UNet2DConditionModel") == 1
    watched.clear()
    pair.check()
    assert not watched


@torch.no_grad()
def test_calls_that_never_recur_fall_back_and_say_so(configs, watched):
    model = compilefast.compile(nn.Sequential(nn.ReLU()), engine="inductor")
    for number in range(30):
        model[0].number = number
        model(torch.ones(4))
    (reason,) = compilefast.stats(model).fallbacks
    assert "nearly every call" in reason and len(watched) < 20


def test_hidden_states_do_not_break_the_graph(configs):
    eager, fast = tiny("sdxl").text_encoder, compilefast.compile(tiny("sdxl").text_encoder, engine="inductor")
    with torch.no_grad():
        for tokens in torch.randint(100, (2, 1, 77)):
            states = [model(tokens, output_hidden_states=True).hidden_states for model in (fast, eager)]
            torch.testing.assert_close(*states)
    assert len(configs) == 1


def test_a_cast_is_seen_though_the_inputs_keep_their_dtype(configs):
    eager, fast = tiny("sd15").text_encoder, tiny("sd15").text_encoder
    compilefast.compile(fast, engine="inductor", strict=True)
    tokens = torch.randint(100, (1, 77))
    with torch.no_grad():
        for dtype in (torch.float32, torch.bfloat16, torch.float32):
            torch.testing.assert_close(fast.to(dtype)(tokens)[0], eager.to(dtype)(tokens)[0])
    assert len(configs) == 2


def test_new_strides_at_the_same_address_are_seen(configs):
    model = compilefast.compile(nn.Sequential(nn.Linear(4, 4)), engine="inductor", strict=True)
    with torch.no_grad():
        model(torch.ones(4))
        model[0].weight.data = model[0].weight.data.t()
        model(torch.ones(4))
    assert len(configs) == 2  # generated code would read it with the old ones


def test_a_hook_added_later_is_not_ignored(configs):
    model = compilefast.compile(
        Decoder(4, block_out_channels=(8,), norm_num_groups=2).eval(), engine="inductor"
    )
    x = torch.randn(1, 4, 4, 4)
    with torch.no_grad():
        plain = model(x)
        model.conv_out.register_forward_hook(lambda module, inputs, output: -output)
        torch.testing.assert_close(model(x), -plain)
    assert compilefast.stats(model).fast_calls == 1


def test_a_hook_added_in_the_middle_of_the_loop_is_not_ignored(configs):
    def add_hook(pipe, step, timestep, tensors):
        if step == 0:
            pipe.unet.conv_out.register_forward_hook(lambda module, inputs, output: -output)
        return tensors

    pair = Twins("sd15", "cpu", engine="inductor")
    pair.check(falls_back="custom Python code", callback_on_step_end=add_hook, output_type="latent")
    assert compilefast.stats(pair.fast.unet).fast_calls == 1


def test_inductors_graphs_outlive_the_thread_that_first_used_them():
    program = """
import sys, threading, time
from compilefast import torch_internals as internals
worker = threading.Thread(target=internals.share_inductor_graphs_with_this_thread)
worker.start()
worker.join()
time.sleep(0.5)  # its C++ state is destroyed after `join` returns
overwrites_freed_memory = [{"other": number} for number in range(1000)]
internals.share_inductor_graphs_with_this_thread()
from torch._inductor.cudagraph_trees import local
print(local.tree_manager_containers, len(local.tree_manager_locks))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "{} 0\n"
