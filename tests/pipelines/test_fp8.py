"""precision="fp8" on whole pipelines. On the CPU, the references emulate e4m3."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

import compilefast
from compilefast.errors import FallbackError
from compilefast.ops import dispatch, fp8
from tests.pipelines.twins import image, tiny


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
