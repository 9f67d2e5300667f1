"""precision="fp8" on whole pipelines. On the CPU, the references emulate e4m3."""

import contextlib
import copy
import re
from unittest import mock

import pytest
import torch

import compilefast
from compilefast.bench.models import build, call_kwargs
from compilefast.errors import FallbackError
from compilefast.ops import dispatch, fp8
from tests.pipelines.twins import image, tiny

OTHERS = ("sd35-medium", "pixart", "wan", "qwen-image", "z-image")


@contextlib.contextmanager
def machine_with(*capabilities):
    cards = [dispatch.Card(capability, 132) for capability in capabilities]
    with (
        mock.patch("torch.cuda.device_count", return_value=len(cards)),
        mock.patch.object(dispatch, "card", lambda device: cards[device.index]),
    ):
        yield


@pytest.mark.parametrize(
    ("capabilities", "reason"),
    [([], "this machine has no GPU"), ([(8, 6), (8, 0)], "compute capability 8.6")],
)
def test_refused_before_anything_changes(capabilities, reason):
    pipe = tiny("sd15")
    attributes = dict(vars(pipe.unet))
    with machine_with(*capabilities), pytest.raises(ValueError, match=f"8.9 or more.*{reason}"):
        compilefast.compile(pipe, precision="fp8")
    assert vars(pipe.unet) == attributes


def test_a_model_on_an_unfit_device_says_so():
    with machine_with((8, 0), (8, 9)):
        pipe, strict = (compilefast.compile(tiny("sd15"), precision="fp8", strict=s) for s in (False, True))
    image(pipe)
    (reason,) = compilefast.stats(pipe.unet).fallbacks
    assert "precision='fp8'" in reason and "the cpu device" in reason
    with pytest.raises(FallbackError, match="precision='fp8'"):
        image(strict)


def test_follows_the_weights(device):
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu and (reason := fp8.why_unfit()):
        pytest.skip(reason)
    eager = tiny("sdxl", device)
    eager = eager.to(torch.float16) if on_gpu else eager
    with mock.patch.object(fp8, "why_unfit", return_value=None):
        fast = compilefast.compile(copy.deepcopy(eager), precision="fp8", strict=True)

        def check():
            found, expected = (
                image(pipe, "sdxl", output_type="latent", guidance_scale=1) for pipe in (fast, eager)
            )
            return expected, (found - expected).float().norm()

        first, error = check()
        assert 1e-4 < error / first.float().norm() < 0.05
        for pipe in (fast, eager):
            for name, weight in pipe.unet.named_parameters():
                if name.endswith(("ff.net.2.weight", "attn2.to_v.weight")):
                    weight.data *= 8  # beyond e4m3's range under the old scales
        second, error = check()
        assert error < 0.2 * (second - first).float().norm()
    assert compilefast.stats(fast).rewrites["fp8_linear"] > 0


def latents(pipe, name):
    arguments = call_kwargs(name, tiny=True, steps=2, device=pipe.device, dtype=torch.bfloat16)
    return pipe(**arguments, output_type="latent")[0].float()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["flux", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)]
)
def test_a_transformer_follows_its_lora(name, device):
    peft = pytest.importorskip("peft")
    if torch.device(device).type == "cuda" and (reason := fp8.why_unfit()):
        pytest.skip(reason)
    eager = build(name, device=device, dtype=torch.bfloat16, tiny=True)
    with mock.patch.object(fp8, "why_unfit", return_value=None):
        fast = compilefast.compile(copy.deepcopy(eager), precision="fp8", strict=True)
        plain = latents(eager, name)
        assert 0 < (latents(fast, name) - plain).norm() < 0.08 * plain.norm()
        layers = compilefast.stats(fast.transformer).rewrites["fp8_blocks"]

        linears = [
            path for path, layer in eager.transformer.named_modules() if type(layer) is torch.nn.Linear
        ]
        targets = [path for path in linears if re.search(r"attn|attention|\.ff|feed_forward|proj_mlp", path)]
        config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=targets, init_lora_weights=False)
        for pipe in (fast, eager):
            torch.manual_seed(0)
            peft.inject_adapter_in_model(config, pipe.transformer).eval()
        adapted = latents(eager, name)
        assert (latents(fast, name) - adapted).norm() < 0.25 * (adapted - plain).norm()
    assert compilefast.stats(fast.transformer).rewrites["fp8_blocks"] == 2 * layers
