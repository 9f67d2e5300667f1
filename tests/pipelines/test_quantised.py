"""A quantisation library's layers run as they are, and the work around them is fused.

A case is skipped without its library.
"""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft import LoraConfig

import compilefast
from compilefast.api import component_reports
from tests.engines.stories import tell
from tests.pipelines.transformers import assert_all_fast, distance, latents
from tests.pipelines.twins import TOLERANCE, VISIBLE, tiny


def replace_linears(model, make):
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is torch.nn.Linear and layer.in_features % 32 == 0:
                setattr(parent, name, make(layer).to(layer.weight.device).eval())


def with_gguf(model):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    def make(layer):
        new, kind = (
            GGUFLinear(layer.in_features, layer.out_features, compute_dtype=torch.float32),
            gguf.GGMLQuantizationType.Q8_0,
        )
        packed = torch.from_numpy(gguf.quants.quantize(layer.weight.detach().cpu().numpy(), kind))
        new.weight, new.bias = GGUFParameter(packed, quant_type=kind), layer.bias
        return new

    replace_linears(model, make)


def with_bitsandbytes(model):
    layers = pytest.importorskip("bitsandbytes").nn

    def make(layer):
        new = layers.Linear4bit(
            layer.in_features, layer.out_features, compute_dtype=torch.float32, quant_type="nf4"
        )
        new.load_state_dict(layer.state_dict())
        return new

    replace_linears(model, make)


def with_torchao(model):
    library = pytest.importorskip("torchao.quantization")
    library.quantize_(model, library.Int8WeightOnlyConfig())


def with_quanto(model):
    library = pytest.importorskip("optimum.quanto")
    library.quantize(model, weights=library.qint8)
    library.freeze(model)


def add_lora(model):
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))


def with_bitsandbytes_and_a_lora(model):
    with_bitsandbytes(model)
    add_lora(model)


def with_casting_and_a_lora(model):
    add_lora(model)
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "quantise",
    [
        with_gguf,
        with_bitsandbytes,
        with_torchao,
        with_quanto,
        with_bitsandbytes_and_a_lora,
        with_casting_and_a_lora,
    ],
)
def test_the_image_is_eagers_with_the_same_layers(quantise, device):
    eager, fast = tiny("flux", device), compilefast.compile(tiny("flux", device))
    plain = latents(fast, "flux", 2)
    for pipe in (eager, fast):
        quantise(pipe.transformer)
    expected = latents(eager, "flux", 2)
    assert distance(latents(fast, "flux", 2), expected) < TOLERANCE < VISIBLE < distance(plain, expected)
    assert_all_fast(fast.transformer)
    (report,) = component_reports(fast.transformer)
    assert report.step_ops["layer"] > 20 and report.step_ops["norm_rope"] == 4


def test_a_hook_on_such_a_layer_is_called_once_a_call():
    pipe, calls = compilefast.compile(tiny("flux")), []
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    latents(pipe, "flux", 1)
    pipe.transformer.transformer_blocks[0].attn.to_q.register_forward_hook(lambda *_: calls.append(1))
    latents(pipe, "flux", 3, height=48)
    assert len(calls) == 3
    assert_all_fast(pipe.transformer)


@pytest.mark.slow
def test_a_calls_lora_scale_is_followed_under_casting():
    eager, fast = tiny("flux"), compilefast.compile(tiny("flux"))
    for pipe in (eager, fast):
        with_casting_and_a_lora(pipe.transformer)
    scales = [{"joint_attention_kwargs": {"scale": scale}} for scale in (1, 0.3)]
    expected = [latents(eager, "flux", 2, **scale) for scale in scales]
    assert max(map(distance, (latents(fast, "flux", 2, **scale) for scale in scales), expected)) < TOLERANCE
    assert distance(*expected) > VISIBLE


@pytest.mark.parametrize(
    "layer", [lambda: torch.nn.BatchNorm1d(4), torch.nn.RReLU], ids=["with statistics", "with random numbers"]
)
def test_a_hooked_layer_that_does_more_than_compute_runs_once(layer):
    def story(accelerate):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), layer())
        add_hook_to_module(model[1], AlignDevicesHook("cpu"))
        accelerate(model)
        yield [model(torch.randn(3, 4)) for _ in range(3)], model.state_dict()

    assert not tell(story).fast_calls
