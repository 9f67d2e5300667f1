"""NCCL inside CUDA graphs, with ranks that share one card. That shows results, and nothing about speed."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

import compilefast
from compilefast import Parallel
from compilefast.bench.models import build, call_kwargs
from compilefast.bench.worker.blocks import convert_to_fp32
from tests.parallel.pipelines import distance, image, tiny
from tests.parallel.ranks import on_ranks

GPU = pytest.mark.gpu
FULL_SIZE = [GPU, pytest.mark.exhaustive]  # these fill a card of 80 GB


def denoiser_and_call(name, device, is_tiny, depth):
    dtype = torch.float16 if name == "sdxl" and device == "cuda" else torch.bfloat16
    pipe, calls = build(name, device=device, dtype=dtype, tiny=is_tiny), []
    model = pipe.unet if name == "sdxl" else pipe.transformer
    if depth:
        del model.transformer_blocks[depth:], model.single_transformer_blocks[depth:]
    with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        pipe(**call_kwargs(name, device, tiny=is_tiny, steps=2, dtype=dtype), output_type="latent")
    return model, calls[0]


def result(model, call):
    return tree_leaves(model(*call[0], **call[1]))[0].cpu()


@torch.no_grad()
def errors(rank, name, parallel, device, is_tiny, depth):
    """Of each call and of eager's, against fp32. The ranks take turns at what needs the most memory."""
    for turn in range(parallel.ranks):
        if turn == rank:
            model, call = denoiser_and_call(name, device, is_tiny, depth)
            if rank == 0:
                eager = result(model, call)
                wide = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, call)
                convert_to_fp32(model)  # a transformer block by block, so that FLUX leaves room for the ranks
                exact = result(model, wide)
                del model
                gc.collect()
                model, call = denoiser_and_call(name, device, is_tiny, depth)
            torch.cuda.empty_cache()
        dist.barrier()
    compilefast.compile(model, parallel=parallel, strict=True)
    found = [result(model, call) for _ in range(3)]
    distances = ([distance(each, exact) for each in found], distance(eager, exact)) if rank == 0 else None
    return distances, found[-1].float().numpy(), compilefast.stats(model)


@pytest.mark.parametrize(
    ("name", "parallel", "device", "is_tiny", "depth"),
    [
        pytest.param("flux", Parallel(sequence=2), "cpu", True, 1, marks=pytest.mark.exhaustive),
        pytest.param("sdxl", Parallel(patches=2), "cpu", True, None, marks=pytest.mark.exhaustive),
        pytest.param("flux", Parallel(sequence=2), "cuda", True, None, marks=GPU),
        pytest.param("sdxl", Parallel(guidance=2, patches=2), "cuda", True, None, marks=GPU),
        pytest.param("sdxl", Parallel(patches=2), "cuda", False, None, marks=FULL_SIZE),
        pytest.param("sdxl", Parallel(guidance=2, patches=2), "cuda", False, None, marks=FULL_SIZE),
        pytest.param("flux", Parallel(sequence=2), "cuda", False, None, marks=FULL_SIZE),
        pytest.param("sd35-medium", Parallel(guidance=2, sequence=2), "cuda", False, None, marks=FULL_SIZE),
        pytest.param("flux", Parallel(sequence=6), "cuda", False, 2, marks=FULL_SIZE),
    ],
    ids=str,
)
def test_in_16_bits_the_error_is_at_most_twice_eagers(name, parallel, device, is_tiny, depth):
    arguments = name, parallel, device, is_tiny, depth
    outcomes = on_ranks(parallel.ranks, errors, *arguments, device=device, timeout=480, deadline=540)
    (ours, eagers), first, _ = outcomes[0]
    assert max(ours) <= 2 * eagers
    for _, output, stats in outcomes:
        assert (output == first).all()
        assert (stats.fast_calls, stats.captures) == (3, int(device == "cuda"))


def whole_pipeline(rank):
    torch.backends.cudnn.allow_tf32 = False
    pipe, sizes = tiny("controlnet", "cuda"), ({}, {"height": 104, "width": 40}, {})
    expected = [image(pipe, "controlnet", steps=4, **size) for size in sizes]
    compilefast.compile(pipe, parallel="auto", strict=True)
    found = [image(pipe, "controlnet", seed=rank, steps=4, **size) for size in sizes]
    return max(map(distance, found, expected)), compilefast.stats(pipe.unet).captures


@GPU
def test_a_pipeline_at_two_sizes():
    for error, captures in on_ranks(3, whole_pipeline, device="cuda"):
        assert error < 1e-3
        assert captures == 2
