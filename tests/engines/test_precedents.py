"""A new size is recorded without a call in eager, unless anything about it is unusual."""

import copy

import pytest
import torch
from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope
from torch import nn

import compilefast
from compilefast.bench import models
from compilefast.graph.layouts import Layouts
from compilefast.graph.nodes import aten
from compilefast.guard import trust
from tests.engines.stories import tell, unet


@pytest.fixture
def as_a_librarys(monkeypatch):
    """This file's layers pass for diffusers' own."""
    lies_in = trust._lies_in
    monkeypatch.setattr(
        trust,
        "_lies_in",
        lambda file, modules: "diffusers" in modules if file == __file__ else lies_in(file, modules),
    )


@pytest.mark.parametrize("stack", [1, 4])
@torch.no_grad()
def test_a_new_size_gives_the_bits_that_it_would_have_as_the_first(stack, device_with_graphs, watched):
    plain = unet(transformer_layers_per_block=stack).to(device_with_graphs)
    seasoned, fresh = (compilefast.compile(copy.deepcopy(plain)) for _ in range(2))
    first, new, prompt = (
        torch.randn(shape, device=device_with_graphs) for shape in ((2, 4, 4, 4), (2, 4, 6, 10), (2, 3, 8))
    )
    seasoned(first, 500, prompt)
    found = seasoned(new, 500, prompt).sample

    assert watched == ["UNet2DConditionModel"]
    assert torch.equal(found, fresh(new, 500, prompt).sample)
    torch.testing.assert_close(found, plain(new, 500, prompt).sample, check_stride=True, atol=1e-4, rtol=1e-4)
    assert compilefast.stats(seasoned).fast_calls == 2


@pytest.mark.parametrize("model", ["sdxl", "controlnet", "flux"])
def test_no_part_of_a_pipeline_runs_in_eager_at_a_new_size(model, device, watched):
    pipe = compilefast.compile(models.build(model, device, tiny=True))
    pipe(**models.call_kwargs(model, device, tiny=True, steps=2, height=64, width=64))
    watched.clear()
    pipe(**models.call_kwargs(model, device, tiny=True, steps=2, height=128, width=64))
    pipe(**models.call_kwargs(model, device, tiny=True, steps=2, height=80, width=48))
    assert not watched and not compilefast.stats(pipe).fallbacks


def test_custom_code_that_only_a_new_size_reaches_runs_once_on_real_values(monkeypatch):
    def story(accelerate):
        given, real = [], aten.upsample_nearest1d.vec
        monkeypatch.setattr(
            torch._C._nn, "upsample_nearest1d", lambda x, *args: given.append(x.clone()) or real(x, *args)
        )
        model = accelerate(nn.Sequential(nn.Linear(4, 4), nn.Upsample(scale_factor=2)))
        for shape in ((2, 2, 2, 4), (2, 2, 4), (2, 2, 4)):
            yield model(torch.randn(shape)), list(given)

    assert tell(story).fast_calls == 1


@pytest.mark.parametrize("shape", [(2, 4, 2, 8), (2, 3, 8, 8), (2, 4, 8, 9)])
def test_a_size_that_eager_refuses_raises_its_error(shape):
    def story(accelerate):
        model = accelerate(nn.Sequential(nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.Linear(6, 2)))
        yield model(torch.randn(2, 4, 8, 8))
        with pytest.raises(RuntimeError) as error:
            model(torch.randn(shape))
        yield str(error.value), model(torch.randn(3, 4, 5, 8))

    assert tell(story).fast_calls == 2


def test_an_argument_is_written_to_once_at_a_new_size(watched):
    def story(accelerate):
        model = accelerate(nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 4)))
        for rows in (2, 3, 3):
            yield model(x := -torch.ones(rows, 4)), x

    assert tell(story).fast_calls == 3 and len(watched) == 1


class KeepsLongInputs(nn.Linear):
    kept = None

    def forward(self, x):
        y = super().forward(x)
        if len(x) > 4 and self.kept is None:
            self.kept = y
        return y


def test_what_a_new_size_stores_on_the_module_is_real(as_a_librarys, watched):
    def story(accelerate):
        model = accelerate(nn.Sequential(KeepsLongInputs(4, 4)))
        for rows in (2, 3, 5, 5):
            yield model(torch.randn(rows, 4)), model[0].kept

    assert tell(story).fast_calls == 3 and len(watched) == 3


def test_a_cache_outside_the_module_is_filled_by_an_eager_call():
    rope = compilefast.compile(QwenEmbedRope(10000, [4, 6, 6], scale_rope=True))
    with torch.no_grad():
        for side in (2, 2, 4):
            rope([(1, side, side)], device=torch.device("cpu"), max_txt_seq_len=3)
    assert compilefast.stats(rope).compiles == 2
    assert not rope._compute_video_freqs(1, 4, 4, 0, torch.device("cpu")).is_inference()


def _operands(op, size, is_transposed, device):
    def draw(*shape):
        return torch.randn(shape, device=device, dtype=torch.float16 if device == "cuda" else torch.float32)

    image = draw(2, size, size + 1, 16).permute(0, 3, 1, 2) if is_transposed else draw(2, 16, size, size + 1)
    heads = [draw(2, n, 3, 64).transpose(1, 2) if is_transposed else draw(2, 3, n, 64) for n in (size, 7, 7)]
    return {
        aten.linear.default: (image.transpose(1, 3), draw(5, 16), draw(5)),
        aten.conv2d.default: (image, draw(8, 16, 3, 3), draw(8), [2, 1], [1, 2], [1, 2]),
        aten.group_norm.default: (image, 4, draw(16), draw(16)),
        aten.scaled_dot_product_attention.default: heads,
    }[op]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("name", ["linear", "conv2d", "group_norm", "scaled_dot_product_attention"])
def test_an_op_that_is_skipped_gives_zeros_in_the_real_results_form(name, is_transposed, device):
    op, layouts = getattr(aten, name).default, Layouts()
    assert layouts.run(op, _operands(op, 4, is_transposed, device), {}, may_skip=True).any()
    for size in (5, 32, 131):
        operands = _operands(op, size, is_transposed, device)
        made_up = layouts.run(op, operands, {}, may_skip=True)
        torch.testing.assert_close(made_up, torch.zeros_like(op(*operands)), check_stride=True)
    assert layouts.run(op, _operands(op, 5, not is_transposed, device), {}, may_skip=True).any()
