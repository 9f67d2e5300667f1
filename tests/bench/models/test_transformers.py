"""The transformers' pipelines, their fp32 reference and their stock variant."""

from functools import partial

import numpy as np
import pytest
import torch

from compilefast.bench import models
from compilefast.bench.models.catalog import TRANSFORMERS
from compilefast.bench.models.components import build_component
from compilefast.bench.models.pipelines import images_of
from compilefast.bench.running import gate
from compilefast.bench.worker import blocks, recipes
from compilefast.bench.worker.internals import in_fp32
from compilefast.bench.worker.probe import Probe

pytestmark = pytest.mark.slow
every_model = pytest.mark.parametrize("name", TRANSFORMERS)


def images(pipe, kwargs):
    return np.stack(images_of(pipe(**kwargs, output_type="np")))


@every_model
def test_the_prompt_moves_each_image_of_a_batch(name):
    pipe = models.build(name, tiny=True)
    first, again, other = (
        images(pipe, models.call_kwargs(name, tiny=True, steps=2, batch=2, width=48, prompt=prompt))
        for prompt in ("a fox", "a fox", "a tram")
    )
    assert first.shape == (18 if name == "wan" else 2, 64, 48, 3)
    assert np.array_equal(first, again)
    assert np.abs(first - other).max(axis=(1, 2, 3)).min() > 1e-4


@every_model
def test_the_reference_is_that_of_a_whole_model_in_fp32_and_keeps_its_blocks_narrow(name):
    whole, by_blocks = (models.build(name, dtype=torch.bfloat16, tiny=True) for _ in range(2))
    whole.to(torch.float32)
    by_blocks.vae.float()
    blocks.convert_to_fp32(by_blocks.transformer)
    expected, found = (
        images(pipe, in_fp32(models.call_kwargs(name, tiny=True, steps=2, dtype=torch.bfloat16)))
        for pipe in (whole, by_blocks)
    )
    assert np.array_equal(found, expected)
    assert blocks.repeated_blocks(by_blocks.transformer)
    for block in blocks.repeated_blocks(by_blocks.transformer):
        assert max(block.parameters(), key=torch.numel).dtype == torch.bfloat16


@every_model
def test_eagers_own_error_is_small_enough_to_judge_others_by(name):
    pipe = models.build(name, dtype=torch.bfloat16, tiny=True)
    kwargs = partial(models.call_kwargs, name, tiny=True, dtype=torch.bfloat16)
    narrow = Probe(torch.bfloat16).run(pipe, kwargs())
    exact = Probe(torch.bfloat16).run(pipe.to(torch.float32), in_fp32(kwargs()))
    assert 0 < gate.errors_of(narrow, narrow, exact)["transformer"].eager_against_fp32 < 0.02


@pytest.mark.parametrize(("name", "count"), [("flux", 4), ("sd35-medium", 3), ("pixart", 2), ("wan", 2)])
def test_stock_compiles_each_block_and_not_the_transformer(name, count, monkeypatch):
    modes = []

    def compile(function, mode, dynamic):
        modes.append((getattr(function, "__self__", None), mode))
        return function

    monkeypatch.setattr(torch, "compile", compile)
    pipe = models.build(name, "meta", tiny=True)
    recipes.with_torch_compile(pipe, "reduce-overhead")
    of_vae = "default" if name == "wan" else "reduce-overhead"
    expected = [(block, "default") for block in blocks.repeated_blocks(pipe.transformer)]
    assert len(expected) == count
    assert modes == [*expected, (pipe.vae.encoder, of_vae), (pipe.vae.decoder, of_vae)]


@pytest.mark.parametrize("name", ["wan", "sd35-medium"])
def test_each_tensor_has_the_dtype_that_loading_a_checkpoint_would_give(name, tmp_path):
    built = build_component(name, dtype=torch.bfloat16, tiny=True)
    built.save_pretrained(tmp_path)
    loaded = type(built).from_pretrained(tmp_path, dtype=torch.bfloat16)
    own, theirs = ({key: value.dtype for key, value in each.state_dict().items()} for each in (built, loaded))
    assert own == theirs


def test_the_gate_sees_a_step_that_is_given_the_other_prompt():
    def outputs():
        return Probe(torch.float32).run(pipe, models.call_kwargs("wan", tiny=True))

    def keep_the_first_prompt(_module, args, kwargs):
        seen.append(kwargs["encoder_hidden_states"])
        return args, kwargs | {"encoder_hidden_states": seen[0] if len(seen) > 2 else seen[-1]}

    pipe, seen = models.build("wan", tiny=True), []
    right = outputs()["transformer"]
    pipe.transformer.register_forward_pre_hook(keep_the_first_prompt, with_kwargs=True)
    assert np.abs(outputs()["transformer"] - right).max() > 1e-2
