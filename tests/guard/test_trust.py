"""Code is judged by what a call runs, and a setting by its value."""

import contextlib
import functools
from unittest import mock

import diffusers
import msgspec
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.transformers.transformer_flux import FluxAttention
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import compilefast
from tests.engines.stories import attention, tell

X = torch.linspace(-2, 2, 24).reshape(1, 3, 8)
PLAIN = AttnProcessor2_0.__call__


@contextlib.contextmanager
def nothing():
    yield


DISGUISES = {
    "wraps": functools.wraps(PLAIN),
    "contextmanager": nothing(),
    "singledispatch": functools.singledispatch,
    "partialmethod": functools.partialmethod,
    "no_grad": torch.no_grad(),
}


@pytest.mark.parametrize("name", DISGUISES)
def test_no_decorator_disguises_custom_code(name):
    def story(accelerate):
        strengths, layer = iter((1, 2, 3)), accelerate(attention())
        yield layer(X)
        scaled = DISGUISES[name](lambda *args, **kwargs: PLAIN(*args, **kwargs) * next(strengths))
        with mock.patch.object(AttnProcessor2_0, "__call__", scaled):
            yield layer(X), layer(X), layer(X)
        yield layer(X)

    stats = tell(story)
    assert stats.fast_calls == 2 and all("custom Python code" in reason for reason in stats.fallbacks)


def test_custom_code_that_no_call_runs_does_no_harm():
    def story(accelerate):
        layer = attention()
        layer.on_save = lambda: print("saved")
        yield accelerate(layer, strict=True)(X)

    assert tell(story).fast_calls == 1


class DoubledLinear(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (
            function(*args, **kwargs or {}) * 2 if function is F.linear else function(*args, **kwargs or {})
        )


class DoubledProduct(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {}) * 2 if op is torch.ops.aten.mm.default else op(*args, **kwargs or {})


OVERRIDES = {
    "a function mode": DoubledLinear,
    "a dispatch mode": DoubledProduct,
    "autocast": lambda: torch.autocast("cpu"),
    "a replaced SDPA": lambda: mock.patch.object(F, "scaled_dot_product_attention", lambda q, k, v, **_: v),
    "a replaced linear": lambda: mock.patch.object(F, "linear", lambda x, *_: x * 2),
    "another built-in function": lambda: mock.patch.object(F, "dropout", lambda x, *_: -x),
}


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_takes_effect_while_it_lasts(name):
    def story(accelerate):
        layer = accelerate(attention())
        plain = layer(X)
        for context in (nothing, OVERRIDES[name], OVERRIDES[name], nothing):
            with context():
                result = layer(X)
            assert (context is nothing) == torch.allclose(result.float(), plain, atol=1e-6)
            yield result.float().round(decimals=1)

    assert tell(story).fast_calls >= 3


def test_the_keywords_of_a_partial_function_are_followed():
    def story(accelerate):
        layer, sharper = accelerate(attention()), functools.partial(F.scaled_dot_product_attention, scale=1)
        with mock.patch.object(F, "scaled_dot_product_attention", sharper):
            for sharper.keywords["scale"] in (1, 1, 5, 1):
                yield layer(X)

    assert tell(story).fast_calls == 4


def test_an_extension_written_in_c_is_custom_code():
    layer = compilefast.compile(nn.Sequential(nn.Tanh()))
    with mock.patch.object(torch, "tanh", msgspec.json.encode):
        assert layer(1) == b"1"
    (reason,) = compilefast.stats(layer).fallbacks
    assert "msgspec" in reason


def test_diffusers_attention_backend_is_part_of_the_key():
    layer = FluxAttention(8, heads=2, dim_head=4, pre_only=True)
    compilefast.compile(layer, strict=True)
    with torch.no_grad():
        for name in ("native", "_native_math", "native"):
            with diffusers.attention_backend(name):
                layer(X)
    assert compilefast.stats(layer).compiles == 2


@pytest.mark.parametrize("number", [np.float32, np.float64, np.array, torch.tensor])
def test_each_value_of_a_sweep_gives_its_own_result(number):
    def story(accelerate):
        layer = accelerate(attention())
        for value in (1.0, 2.0, 3.0, 4.0, 2.0):
            layer.rescale_output_factor = None  # so that the next value may take the old one's address
            layer.rescale_output_factor = number(value)
            yield layer(X)

    assert tell(story).calls == 5


def test_an_array_that_is_written_to_is_seen():
    def story(accelerate):
        layer = accelerate(attention())
        layer.rescale_output_factor = np.ones(8, np.float32)
        for layer.rescale_output_factor[0] in (1, 1, 2, 1):
            yield layer(X)

    assert tell(story).calls == 4


def test_a_mask_that_is_read_on_the_host_is_followed():
    def story(accelerate):
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        model = accelerate(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval())
        causal = nn.Transformer.generate_square_subsequent_mask(3)
        for mask in (causal, causal, causal.t().contiguous(), causal):
            yield model(X, mask)

    assert tell(story).calls == 4
