"""To its caller, a compiled module has run its `forward` exactly once."""

import contextlib
import copy
import os
import signal
import threading

import diffusers
import peft
import pytest
import safetensors.torch
import torch
from torch import nn

import compilefast
from compilefast.backend import backend
from compilefast.passes import simplify
from tests.engines.stories import step, tell, unet


def test_a_list_that_is_popped_ends_as_in_eager():
    def story(accelerate):
        model = accelerate(unet())
        for _ in range(3):
            residuals = [torch.randn(1, 16, 4, 4), torch.randn(1, 16, 2, 2)]
            yield step(model, down_intrablock_additional_residuals=residuals), residuals

    assert tell(story).fast_calls == 3


def test_an_argument_that_is_written_to_changes_once():
    def story(accelerate):
        model, x = accelerate(nn.Sequential(nn.LeakyReLU(0.5, inplace=True))), -torch.ones(4, 6)
        for view in (x, x, x[:, ::2], x[:, ::2], x.t(), x.t()):
            yield model(view) is view, x.clone()

    assert tell(story).fast_calls == 6


def test_views_and_copies_of_an_argument_are_eagers():
    def story(accelerate):
        model = accelerate(nn.Sequential(nn.Flatten(0)))
        for strided in (False, False, True, True, False):
            x = torch.randn(4, 6)
            model(x.t() if strided else x).zero_()
            yield x

    assert tell(story).fast_calls == 5


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.BatchNorm1d(4), lambda: nn.Dropout(), lambda: nn.utils.spectral_norm(nn.Linear(4, 4))],
)
def test_state_and_random_numbers_advance_once_a_call(layer):
    def story(accelerate):
        model = accelerate(nn.Sequential(layer()))
        for _ in range(4):
            yield model(torch.randn(3, 4)), copy.deepcopy(model.state_dict()), torch.get_rng_state()
        model.eval()
        yield model(torch.randn(3, 4))

    assert sum(tell(story).fallbacks.values()) >= 4


def test_a_cache_that_the_first_call_fills_is_no_obstacle():
    def story(accelerate):
        model = accelerate(nn.Sequential(nn.LazyBatchNorm1d()).eval())
        for _ in range(4):
            yield model(torch.randn(3, 4))

    stats = tell(story)
    assert (stats.fast_calls, sum(stats.fallbacks.values())) == (3, 1)


def test_results_are_inference_tensors_only_in_inference_mode():
    def story(accelerate):
        model = accelerate(nn.Linear(2, 2))
        for mode in (torch.inference_mode, torch.no_grad) * 2:
            with mode():
                yield model(torch.ones(2)).is_inference()

    assert tell(story).fast_calls == 4


def test_parameters_are_only_read():
    model = unet()
    held = [(weight.data_ptr(), weight.stride(), weight._version) for weight in model.parameters()]
    with torch.no_grad():
        for _ in range(2):
            step(compilefast.compile(model, strict=True))
    assert [(weight.data_ptr(), weight.stride(), weight._version) for weight in model.parameters()] == held
    assert safetensors.torch.save({name: weight.data for name, weight in model.named_parameters()})


@pytest.mark.parametrize(
    "config",
    [
        lambda **common: peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False, **common),
        lambda **common: peft.OFTConfig(r=0, oft_block_size=4, init_weights=False, **common),
        lambda **common: peft.HRAConfig(r=2, init_weights=False, **common),
        lambda **common: peft.LoHaConfig(r=2, init_weights=False, **common),
    ],
    ids=["dora", "oft", "hra", "loha"],
)
def test_adapters_on_convolutions(config):
    def story(accelerate):
        model = accelerate(unet())
        yield step(model)
        model.add_adapter(config(target_modules=["conv1"]))
        yield step(model.eval()), step(model)

    assert tell(story).calls == 3


def test_training_between_images():
    def story(accelerate):
        model = unet()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.01, fused=True)
        accelerate(model)
        for _ in range(2):
            yield step(model)
            with torch.enable_grad():
                step(model).square().mean().backward()
            optimizer.step()
        yield step(model)

    assert tell(story).fast_calls == 3


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_runs_its_own_weights(clone):
    def story(accelerate):
        model, x = accelerate(nn.Linear(4, 4)), torch.randn(2, 4)
        yield model(x)
        other = clone(model)
        other._parameters = {"weight": nn.Parameter(torch.randn(4, 4)), "bias": None}
        yield other(x), model(x), other(x)

    assert tell(story).fast_calls == 2


def test_diffusers_does_not_take_it_for_torch_compile():
    model = compilefast.compile(unet())
    assert not diffusers.utils.torch_utils.is_compiled_module(model)
    model.enable_lora_hotswap(target_rank=4)


@pytest.mark.parametrize("draws", [False, True])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")])
def test_modes_inside_a_backend_graph_are_eagers_and_end_with_it(mode, draws):
    def function(x):
        with mode():
            return layer(x) + (torch.rand_like(x) if draws else 1)

    def outcome(run):
        torch.manual_seed(0)
        y = run(torch.ones(2, 4))
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        return y.tolist(), y.dtype, y.requires_grad, modes

    torch.compiler.reset()
    layer, compiled = nn.Linear(4, 4), torch.compile(function, backend=backend)
    with torch.no_grad():
        assert [outcome(compiled) for _ in range(3)] == [outcome(function)] * 3


@contextlib.contextmanager
def while_rewriting(monkeypatch, action):
    """Does `action` in the middle of our own work, once."""
    erase, pending = simplify.replace, [action]

    def interrupted(*args):
        while pending:
            pending.pop()()
        erase(*args)

    monkeypatch.setattr(simplify, "replace", interrupted)
    with torch.no_grad():
        yield
    assert not pending


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError, ValueError, KeyboardInterrupt])
def test_a_signal_handlers_exception_reaches_the_caller(error, monkeypatch):
    def handler(*_):
        raise error

    model, previous = compilefast.compile(unet()), signal.signal(signal.SIGUSR1, handler)
    try:
        with while_rewriting(monkeypatch, lambda: signal.raise_signal(signal.SIGUSR1)):
            with pytest.raises(error):
                step(model)
            step(model)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    stats = compilefast.stats(model)
    assert (stats.fast_calls, stats.fallbacks) == (1, {})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_recording_runs(monkeypatch):
    def fork():
        if not (child := os.fork()):
            signal.alarm(30)
            torch.set_num_threads(1)  # OpenMP's own threads do not survive a fork
            os._exit(int(not torch.no_grad()(step)(model).isfinite().all()))
        statuses.append(os.waitpid(child, 0)[1])

    def fork_from_another_thread():
        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()

    model, statuses = compilefast.compile(unet()), []
    with while_rewriting(monkeypatch, fork_from_another_thread):
        step(model)
    assert statuses == [0]


@torch.no_grad()
def test_torch_compile_elsewhere_in_the_process_costs_no_recording(watched):
    elsewhere = torch.compile(lambda x: x + 1, backend="eager")
    elsewhere(torch.ones(1))
    model = compilefast.compile(unet(mid_block_type="UNetMidBlock2DCrossAttn"))  # it slices a ModuleList
    for _ in range(3):
        step(model)
        elsewhere(torch.ones(1))
    assert compilefast.stats(model).compiles == len(watched) == 1
