"""With an exact split, rank 0's image is the one that a single process makes from rank 0's seed."""

import pytest
import torch

import compilefast
from compilefast import Parallel
from compilefast.ops import fp8
from compilefast.parallel.mesh import ConnectedMesh
from compilefast.passes import batch_modulation
from compilefast.passes.fp8 import fp8_blocks
from tests.parallel.pipelines import compared, distance, image, tiny
from tests.parallel.ranks import on_ranks
from tests.pipelines.test_lora import adapter

pytestmark = pytest.mark.slow

ROUNDING = 2e-5  # of fp32, against the image's own spread. A wrong row or token gives a thousand times that.
TRANSFORMERS = ("flux", "sd35-medium", "pixart", "wan", "qwen-image", "z-image")
UNETS = ("sd15", "sd21", "sdxl", "controlnet")
ODD_TOKENS = {"batch": 2, "tokens": 7, "height": 48, "width": 80}
ODD_ROWS = {"height": 104, "width": 40}  # 13 rows, then 7 and 4


def rare(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def check(ranks, name, parallel, split, *calls):
    outcomes = on_ranks(ranks, compared, name, parallel, calls or [{}])
    assert outcomes[0].error < ROUNDING
    for outcome in outcomes:
        denoisers = {outcome.splits[part] for part in outcome.splits if part != "vae.decoder"}
        assert denoisers == {split}
        assert all(reason.startswith("a first call") for reason in outcome.stats.fallbacks)
        if name not in ("wan", "qwen-image"):  # their VAE keeps a cache of frames, and runs by regions
            assert outcome.splits["vae.decoder"] == f"patches={ranks}"
    return outcomes


def test_guidance_takes_one_exchange():
    assert check(2, "sd15", Parallel(guidance=2), "guidance=2")[0].exchanges["unet"] == 1


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_sequence_with_tokens_that_do_not_divide(name):
    check(2, name, Parallel(sequence=2), "sequence=2", ODD_TOKENS | {"steps": 3})


@pytest.mark.parametrize("name", [*map(rare, TRANSFORMERS)])
def test_more_ranks_than_heads_or_than_tokens_in_the_prompt(name):
    check(3, name, Parallel(sequence=3), "sequence=3", {"tokens": 2, "steps": 3})


@pytest.mark.exhaustive
def test_a_batch_whose_prompts_differ_in_length():
    prompts = [torch.randn(tokens, 32, generator=torch.Generator().manual_seed(0)) for tokens in (9, 40)]
    check(2, "z-image", "auto", "sequence=2", {"steps": 3, "extra": {"prompt_embeds": prompts}})


@pytest.mark.parametrize("name", ["controlnet", *map(rare, UNETS[:3])])
def test_uneven_patches(name):
    check(3, name, Parallel(patches=3), "patches=3", ODD_ROWS)


@pytest.mark.parametrize("name", [*map(rare, UNETS)])
def test_new_sizes_and_maps_with_fewer_rows_than_ranks(name):
    check(4, name, Parallel(patches=4), "patches=4", {}, {"height": 200, "width": 24}, {"height": 24}, {})


@pytest.mark.parametrize(
    ("ranks", "name", "parallel", "split"),
    [
        (4, "sdxl", "auto", "guidance=2, patches=2"),
        rare(4, "sd35-medium", "auto", "guidance=2, sequence=2"),
        (2, "wan", "auto", "sequence=2"),  # it calls the model once for each prompt
        rare(3, "sd15", "auto", "patches=3"),
        rare(4, "controlnet", Parallel(guidance=2, patches=2), "guidance=2, patches=2"),
        rare(4, "sd15", Parallel(sequence=2, patches=2), "sequence=2, patches=2"),
        rare(2, "pixart", Parallel(patches=2), "patches=2"),
        rare(6, "flux", "auto", "sequence=6"),
    ],
)
def test_combinations(ranks, name, parallel, split):
    check(ranks, name, parallel, split)


def with_batched_modulation(rank):
    batch_modulation.FEWEST_BYTES = 1  # the process ends with this test
    return compared(rank, "flux", Parallel(sequence=2), [{"steps": 6}])


@pytest.mark.exhaustive
def test_a_share_looks_up_its_modulations():
    outcomes = on_ranks(2, with_batched_modulation)
    assert outcomes[0].error < ROUNDING
    assert all(outcome.stats.rewrites["batch_modulation"] for outcome in outcomes)


def with_lora(rank):
    pipe, weights = tiny("sd15"), adapter("sd15", 1)
    plain = image(pipe, "sd15")
    pipe.load_lora_weights(dict(weights))
    expected = image(pipe, "sd15")
    pipe.unload_lora_weights()
    compilefast.compile(pipe, parallel=Parallel(patches=2), strict=True)
    image(pipe, "sd15", seed=rank)
    pipe.load_lora_weights(dict(weights))
    found = image(pipe, "sd15", seed=rank)
    return distance(found, expected), distance(plain, expected), compilefast.stats(pipe).rewrites


@pytest.mark.exhaustive
def test_a_lora_that_is_loaded_later():
    for error, effect, rewrites in on_ranks(2, with_lora):
        assert error < ROUNDING < effect / 100
        assert rewrites["merge_lora"]


def with_other_scales(rank, disable):
    eager, pipe = tiny("sd15"), tiny("sd15")
    for each in (eager, pipe):
        each.load_lora_weights(adapter("sd15", 1))
    compilefast.compile(pipe, parallel=Parallel(patches=2), strict=True, disable=disable)
    first, recordings = image(pipe, "sd15", seed=rank), compilefast.stats(pipe).compiles
    for each in (eager, pipe):
        each.set_adapters(each.get_active_adapters(), [0.5])
    found, expected = image(pipe, "sd15", seed=rank), image(eager, "sd15")
    return distance(found, expected), distance(first, expected), compilefast.stats(pipe).compiles - recordings


@pytest.mark.exhaustive
@pytest.mark.parametrize("disable", [[], ["merge_lora"]])
def test_a_new_scale_costs_no_recording(disable):
    for error, effect, recordings in on_ranks(2, with_other_scales, disable):
        assert error < ROUNDING < effect / 100
        assert recordings == 0


def in_fp8(rank, name, parallel):
    fp8.why_unfit, fp8_blocks.BREAK_EVEN_WIDTH = lambda device=None: None, 0
    pipe = tiny(name)
    exact = image(pipe, name)
    alone = image(compilefast.compile(pipe, precision="fp8"), name)
    compilefast.compile(pipe, precision="fp8", parallel=parallel, strict=True)
    found = image(pipe, name, seed=rank)
    return distance(found, exact), distance(alone, exact), compilefast.stats(pipe).rewrites


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "parallel", "passes"),
    [
        ("flux", Parallel(sequence=2), {"fp8_blocks"}),
        ("sdxl", Parallel(guidance=2), {"fp8_conv", "fp8_linear"}),
        ("sdxl", Parallel(patches=2), {"fp8_conv", "fp8_linear"}),
    ],
)
def test_fp8_is_as_near_as_on_one_rank(name, parallel, passes):
    for error, alone, rewrites in on_ranks(2, in_fp8, name, parallel):
        assert ROUNDING < error < 2 * alone
        assert passes <= rewrites.keys()


def bytes_from_rank_0(rank):
    sizes, broadcast = [], ConnectedMesh.broadcast
    ConnectedMesh.broadcast = lambda mesh, data: (sizes.append(len(data)), broadcast(mesh, data))
    pipe, extra = tiny("pixart"), {"output_type": "latent"}
    expected = [image(pipe, "pixart", steps=4, prompt=prompt, extra=extra) for prompt in "ab"]
    compilefast.compile(pipe, parallel="auto")
    found = [image(pipe, "pixart", rank, 4, prompt=prompt + "x" * rank, extra=extra) for prompt in "ab"]
    return max(map(distance, found, expected)), sizes


def test_the_prompt_is_rank_0s_and_is_sent_once_an_image():
    (error, sizes), (_, received) = on_ranks(2, bytes_from_rank_0)
    assert error < ROUNDING
    assert sizes == received
    assert sizes.count(max(sizes)) == 2
    assert len(sizes) == 2 * (2 + 4 * 2)  # the prompt and its mask; then the latents and the timestep


def with_diffusers_own(rank):
    from diffusers import ContextParallelConfig

    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    pipe = tiny("flux")
    expected = image(pipe, "flux", steps=3)
    compilefast.compile(pipe)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("ring", "ulysses"))
    pipe.transformer.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2, mesh=mesh))
    return distance(image(pipe, "flux", steps=3), expected), compilefast.stats(pipe.transformer)


def test_diffusers_own_parallelism_keeps_working():
    for error, stats in on_ranks(2, with_diffusers_own):
        assert error < ROUNDING
        assert stats.calls == 3
        assert stats.compiles
