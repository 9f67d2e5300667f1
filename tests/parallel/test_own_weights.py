"""Layers that fetch, cast or unpack their own weights are called on each rank's share."""

import functools

import accelerate
import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import compilefast
from compilefast import Parallel
from compilefast.graph.holes import Hole
from compilefast.parallel.mesh import current_mesh, rehearsal
from tests.parallel.pipelines import distance, image, tiny
from tests.parallel.ranks import on_ranks
from tests.parallel.test_exact import ODD_ROWS, ODD_TOKENS, ROUNDING, TRANSFORMERS, rare
from tests.pipelines import test_quantised as quantised
from tests.pipelines.test_offloading import denoiser

pytestmark = pytest.mark.slow


def cast(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def by_leaves(model):
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


def sequentially(model):
    accelerate.cpu_offload(model, torch.device("cpu"))


def with_own_weights(rank, name, prepare, parallel, call):
    pipe = tiny(name)
    prepare(denoiser(pipe))
    expected = image(pipe, name, **call)
    compilefast.compile(denoiser(pipe), parallel=parallel)
    found = image(pipe, name, seed=rank, **call)
    (traffic,) = current_mesh().traffic.values()
    return distance(found, expected), traffic.split


@pytest.mark.parametrize(
    ("ranks", "name", "prepare", "split", "call"),
    [
        (4, "sd15", cast, "guidance=2, patches=2", ODD_ROWS),
        rare(3, "sdxl", cast, "patches=3", ODD_ROWS),
        rare(4, "sd15", cast, "guidance=2, patches=2", {"height": 8}),
        rare(3, "sd15", by_leaves, "patches=3", ODD_ROWS),
        rare(4, "sdxl", sequentially, "guidance=2, patches=2", {}),
        rare(2, "flux", by_leaves, "sequence=2", {}),
        (3, "flux", cast, "sequence=3", ODD_TOKENS),
        *(rare(3, name, cast, "sequence=3", {"tokens": 2, "steps": 3}) for name in TRANSFORMERS),
        rare(4, "sd35-medium", cast, "guidance=2, sequence=2", {}),
        rare(2, "flux", quantised.with_casting_and_a_lora, "sequence=2", {}),
    ],
)
def test_the_image_is_eagers_with_the_same_layers(ranks, name, prepare, split, call):
    error, chosen = on_ranks(ranks, with_own_weights, name, prepare, "auto", call)[0]
    assert error < ROUNDING and chosen == split


@pytest.mark.parametrize(
    ("library", "quantise"),
    [
        ("gguf", quantised.with_gguf),
        ("bitsandbytes", quantised.with_bitsandbytes_and_a_lora),
        ("torchao", quantised.with_torchao),
        ("optimum.quanto", quantised.with_quanto),
    ],
)
def test_quantised_weights(library, quantise):
    pytest.importorskip(library)
    error, _ = on_ranks(2, with_own_weights, "flux", quantise, Parallel(sequence=2), {})[0]
    assert error < ROUNDING


def wrapping_round(layer, x, weight, bias):
    widths = [width for width in layer.padding[::-1] for _ in range(2)]
    return F.conv2d(F.pad(x, widths, "circular"), weight, bias, layer.stride)


def changed_later(rank):
    eager, pipe = tiny("sd15"), tiny("sd15")
    for unet in (eager.unet, compilefast.compile(pipe.unet, parallel=Parallel(patches=2))):
        unet.conv_out.__class__ = type("Last", (torch.nn.Conv2d,), {})
        cast(unet)
    changes = (
        lambda patch, unet: [patch.setattr(unet.conv_out, name, 2) for name in ("dilation", "padding")],
        lambda patch, unet: patch.setattr(unet.conv_out, "padding_mode", "circular"),
        lambda patch, unet: patch.setitem(
            vars(unet.conv_out), "_conv_forward", functools.partial(wrapping_round, unet.conv_out)
        ),
        lambda patch, unet: patch.setattr(type(unet.conv_out), "_conv_forward", wrapping_round),
    )
    errors = []
    for change in changes:
        plain = image(pipe, "sd15")
        with pytest.MonkeyPatch.context() as patch:
            change(patch, eager.unet), change(patch, pipe.unet)
            expected = image(eager, "sd15")
            errors.append((distance(image(pipe, "sd15"), expected), distance(plain, expected)))
    return errors


@pytest.mark.exhaustive
def test_a_convolution_that_comes_to_read_other_rows_gets_them():
    for error, effect in on_ranks(2, changed_later)[0]:
        assert error < ROUNDING < effect / 100


class Unread(torch.nn.Module):
    def __init__(self, last):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), last])
        for layer in self.layers:
            add_hook_to_module(layer, AlignDevicesHook("cpu"))

    def forward(self, x, prompt):
        for layer, given in zip(self.layers, (prompt, x), strict=False):
            layer(given)
        return self.layers[2](x)


@pytest.mark.parametrize(("normalised", "batch"), [(4, 1), ((2, 4), 2)], ids=["a share", "the whole"])
def test_each_is_called_once_and_in_its_turn_even_if_nothing_reads_it(normalised, batch, monkeypatch):
    calls, call = [], Hole.__call__
    monkeypatch.setattr(
        Hole, "__call__", lambda hole, x: calls.append((hole.number, len(x))) or call(hole, x)
    )
    model = Unread(torch.nn.LayerNorm(normalised)).eval()
    with rehearsal(rank=0, ranks=2), torch.no_grad():
        compilefast.compile(model, parallel=Parallel(guidance=2), trust=[Unread], strict=True)
        model(torch.ones(2, 4), torch.ones(2, 4))
    assert calls == [(0, 2), (1, 1), (2, batch)]
