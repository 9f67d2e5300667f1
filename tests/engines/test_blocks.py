"""Blocks that are alike are recorded and rewritten once, and the program is none the worse for it."""

import pytest
import torch
from diffusers import UNet2DModel
from peft import LoraConfig

import compilefast
from compilefast.api import component_reports
from compilefast.bench.models.components import build_component
from compilefast.engines import blocks
from compilefast.ops import fp8
from compilefast.passes.attention import cross_attention
from tests.pipelines.transformers import FAMILIES, assert_all_fast, deepened, distance, latents
from tests.pipelines.twins import TOLERANCE, VISIBLE


@pytest.fixture
def recorded(monkeypatch):
    found, record = [], blocks.record_block
    monkeypatch.setattr(blocks, "record_block", lambda *args: found.append(record(*args)) or found[-1])
    return found


def launches(pipe):
    (report,) = component_reports(pipe.transformer)
    return {name: count for name, count in report.step_ops.items() if "norm" in name or name == "cat"}


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_each_kind_of_block_is_recorded_once(model, device, recorded, monkeypatch):
    expected = latents(deepened(model, device, 5), model, 2)
    fast = compilefast.compile(deepened(model, device, 5))
    assert distance(latents(fast, model, 2), expected) < TOLERANCE
    # PixArt's first block gets its tokens in another layout.
    kinds = {"flux": 2, "pixart": 2, "z-image": 3}.get(model, 1) * compilefast.stats(
        fast.transformer
    ).compiles
    assert len(recorded) == kinds and all(recorded)

    monkeypatch.setattr(blocks, "FEWEST_ALIKE", 100)
    flat = compilefast.compile(deepened(model, device, 5))
    latents(flat, model, 2)
    assert len(recorded) == kinds
    assert launches(fast) == launches(flat)


def with_lora(pipe, layers):
    torch.manual_seed(1)
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=layers, init_lora_weights=False))


def detune(pipe):
    pipe.transformer.transformer_blocks[2].norm2.eps = 1.0


def tie(pipe):
    stack = pipe.transformer.transformer_blocks
    stack[2] = stack[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        detune,
        tie,
        lambda pipe: with_lora(pipe, ["to_q"]),
        lambda pipe: with_lora(pipe, r".*blocks\.1\.attn\.to_v"),
    ],
    ids=["a setting of one", "one block twice", "a LoRA in all", "a LoRA in one"],
)
def test_a_block_that_differs_is_told_apart(change):
    eager, fast = deepened("flux", "cpu"), compilefast.compile(deepened("flux", "cpu"))
    before = latents(fast, "flux", 2)
    for pipe in (eager, fast):
        change(pipe)
    for settings in (None, {"scale": 0.3}):
        expected = latents(eager, "flux", 2, joint_attention_kwargs=settings)
        assert distance(latents(fast, "flux", 2, joint_attention_kwargs=settings), expected) < TOLERANCE
    assert distance(latents(eager, "flux", 2), before) > VISIBLE
    assert_all_fast(fast.transformer)


@pytest.mark.slow
def test_fp8_reaches_every_block_and_its_seams(monkeypatch):
    monkeypatch.setattr(fp8, "why_unfit", lambda device=None: None)
    results = []
    for fewest in (3, 100):
        monkeypatch.setattr(blocks, "FEWEST_ALIKE", fewest)
        pipe = compilefast.compile(deepened("flux", "cpu"), precision="fp8", strict=True)
        results.append(
            (latents(pipe, "flux", 1), launches(pipe), compilefast.stats(pipe).rewrites["fp8_blocks"])
        )
    (shared, *counts), (flat, *flat_counts) = results
    assert counts == flat_counts and counts[0]["fp8_residual_norm"]
    assert (shared - flat).norm() < 0.02 * flat.norm()


@pytest.mark.parametrize("model", ["z-image", "qwen-image"])
def test_a_model_that_caches_its_rotations_is_fast_from_its_first_call(model, device):
    fast = compilefast.compile(deepened(model, device, 1))
    first = latents(fast, model, 2)
    assert_all_fast(fast.transformer)
    assert torch.equal(first, latents(fast, model, 2))


def deep_unet(change="nothing"):
    """With the arguments of a call."""
    unet = build_component("unet-sdxl", tiny=True, transformer_layers_per_block=[1, 1, 4], layers_per_block=1)
    torch.manual_seed(0)
    if change == "a LoRA":
        unet.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_k"], init_lora_weights=False))
    if change == "one block":
        unet.mid_block.attentions[0].transformer_blocks[2].norm2.eps = 1.0
    width, ids = unet.config.projection_class_embeddings_input_dim, unet.config.addition_time_embed_dim
    added = {"text_embeds": torch.randn(2, width - 6 * ids), "time_ids": torch.randn(2, 6)}
    prompt = torch.randn(2, 7, unet.config.cross_attention_dim)
    return unet, (torch.randn(2, 4, 8, 8), 5, prompt), {"added_cond_kwargs": added}


def assert_same_as_if_flat(build, recorded, monkeypatch, **options):
    """Returns the report on the model with its blocks shared."""

    @torch.no_grad()
    def report_and_result():
        unet, args, kwargs = build()
        result = compilefast.compile(unet, strict=True, **options)(*args, **kwargs).sample
        return component_reports(unet)[0], result

    report, result = report_and_result()
    assert (kinds := len(recorded)) and all(recorded)
    monkeypatch.setattr(blocks, "FEWEST_WRITTEN_OUT", 100)
    flat, expected = report_and_result()
    assert len(recorded) == kinds and torch.equal(result, expected)
    assert report.step_ops == flat.step_ops
    # Equal calls in several blocks become one as those are written out, which no pass counts.
    assert report.stats.rewrites | {"simplify": 0} == flat.stats.rewrites | {"simplify": 0}
    return report


@pytest.mark.parametrize(
    "change", ["nothing", pytest.param("a LoRA", marks=pytest.mark.exhaustive), "one block"]
)
def test_a_unets_blocks_are_matched_once_and_give_the_same_program(change, recorded, monkeypatch):
    fused, fuse = [], cross_attention.split_like
    monkeypatch.setattr(cross_attention, "split_like", lambda *args: fused.append(1) or fuse(*args))
    report = assert_same_as_if_flat(lambda: deep_unet(change), recorded, monkeypatch)
    assert len(recorded) == 1
    # The deep stack's 4 blocks, but for an odd one, are matched as one. The flat model adds its own.
    assert len(fused) == 2 * report.stats.rewrites["cross_attention"] - 3 + (change == "one block")


@pytest.mark.exhaustive
def test_fp8_reaches_a_unets_shared_blocks(recorded, monkeypatch):
    monkeypatch.setattr(fp8, "why_unfit", lambda device=None: None)
    report = assert_same_as_if_flat(deep_unet, recorded, monkeypatch, precision="fp8")
    assert report.stats.rewrites["fp8_linear"] > 4


def test_a_deep_stack_of_convolutions_keeps_its_channels_last(recorded, monkeypatch):
    def build():
        torch.manual_seed(0)
        kinds = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = UNet2DModel(block_out_channels=[16], layers_per_block=4, norm_num_groups=4, **kinds)
        return unet.eval(), (torch.randn(1, 3, 8, 8), 5), {}

    assert_same_as_if_flat(build, recorded, monkeypatch)
