import logging
import time

import diffusers
import pytest
import torch
import transformers
from diffusers.models.attention import BasicTransformerBlock
from torch import nn

from compilefast.backend import backend
from tests.pipelines.transformers import deepened, distance, latents
from tests.pipelines.twins import TOLERANCE


@pytest.fixture(autouse=True)
def fresh_dynamo_without_gradients():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def strictly(function, **options):
    """With `strict`, a result that comes back came by the fast path."""
    return torch.compile(function, backend=backend, options={"strict": True}, **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_resnet(device):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = transformers.ResNetModel(config).to(device).eval()
    compiled = strictly(model)
    for _ in range(2):
        x = torch.randn(2, 3, 32, 32, device=device)
        assert_close(compiled(x).pooler_output, model(x).pooler_output)
        model.embedder.embedder.normalization.running_mean.add_(0.5)
        model.embedder.embedder.convolution.weight.data.neg_()


def test_a_diffusion_transformer(device):
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8, num_embeds_ada_norm=10)
    model.to(device).eval()
    compiled = strictly(model)
    for step in (1, 5):
        inputs = torch.randn(2, 4, 8, 8, device=device), *torch.tensor([[step, step], [2, 3]], device=device)
        assert_close(compiled(*inputs).sample, model(*inputs).sample)


def test_graph_breaks_keep_eagers_strides(device):
    layer = nn.Conv2d(3, 8, 3).to(device)

    def function(x):
        hidden = layer(x)
        torch._dynamo.graph_break()
        return hidden.view(2, -1) * 2 if hidden.sum() > 0 else hidden.view(2, -1) - 1

    for x in torch.randn(3, 2, 3, 6, 6, device=device):
        assert_close(strictly(function)(x), function(x))


def test_dynamic_shapes_and_a_changing_float(device):
    def function(x, scale):
        return (x * scale).reshape(x.shape[0] * 2, -1).sum(1) + x.shape[0]

    compiled = strictly(function, dynamic=True)
    for rows, scale in ((3, 0.5), (5, 0.25), (7, 2.5), (3, 0.125)):
        x = torch.randn(rows, 4, device=device)
        assert_close(compiled(x, scale), function(x, scale))


def test_mutated_inputs(device):
    def function(x, y):
        x[1:].mul_(y[1:])
        return x + 1

    ours, theirs = torch.full((3, 4), 2.0, device=device), torch.full((3, 4), 2.0, device=device)
    y = torch.randn(3, 4, device=device)
    for _ in range(2):
        assert_close(strictly(function)(ours, y), function(theirs, y))
        assert_close(ours, theirs)


def test_a_mutated_input_that_another_overlaps(device):
    def function(x, y):
        x.add_(1)
        return y * 2

    ours, theirs = torch.zeros(4, device=device), torch.zeros(4, device=device)
    assert_close(
        torch.compile(function, backend=backend)(ours[:3], ours[1:]), function(theirs[:3], theirs[1:])
    )
    assert_close(ours, theirs)


def test_two_modules_that_share_one_graph(device):
    first, second = (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to(device) for _ in range(2))
    x = torch.randn(3, 4, device=device)
    for model in (first, second, first):
        assert_close(strictly(model)(x), model(x))


def test_gradients_fall_back(device, caplog):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device), torch.randn(3, 4, device=device)
    with torch.enable_grad():
        runs = torch.compile(model, backend=backend), model
        assert_close(*(torch.autograd.grad(run(x).sum(), model[0].weight) for run in runs))
    assert "gradients are needed" in caplog.text


def test_unknown_option():
    with pytest.raises(Exception, match="unknown option 'fast'; valid choices: engine"):
        torch.compile(lambda x: x + 1, backend=backend, options={"fast": True})(torch.ones(1))


@pytest.mark.gpu
def test_many_alike_blocks_are_captured_once_and_beat_eager():
    def seconds():
        """Of the host, which these small blocks wait for. Other tests may be using the GPU."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        blocks(x)
        return time.perf_counter() - start

    blocks = nn.Sequential(*(BasicTransformerBlock(320, 5, 64) for _ in range(24)))
    blocks.to("cuda", torch.float16).eval()
    x = torch.randn(1, 256, 320, device="cuda", dtype=torch.float16)
    expected, eagers = blocks(x), min(seconds() for _ in range(20))
    for block in blocks:
        block.compile(backend=backend, options={"strict": True})
    for _ in range(3):
        assert (blocks(x) - expected).norm() < 0.01 * expected.norm()
    ours = min(seconds() for _ in range(20))
    print(f"ms for 24 blocks: eager {eagers * 1e3:.2f}, compiled {ours * 1e3:.2f}")
    assert ours <= eagers


@pytest.mark.slow
def test_repeated_blocks_of_a_transformer_get_its_passes(device, caplog):
    eager, fast = deepened("flux", device), deepened("flux", device)
    fast.transformer.compile_repeated_blocks(backend="compilefast", options={"strict": True})
    with caplog.at_level(logging.DEBUG, logger="compilefast.passes"):
        assert distance(latents(fast, "flux", 2), latents(eager, "flux", 2)) < TOLERANCE
    assert all(f"after {name}" in caplog.text for name in ("norm_rope", "modulated_norm", "gelu_gemm"))
