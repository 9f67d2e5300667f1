"""The harness's tiny pipelines, on every rank."""

from typing import NamedTuple

import torch

import compilefast
from compilefast.bench.models import build, call_kwargs
from compilefast.parallel.mesh import current_mesh


class Outcome(NamedTuple):
    error: float  # of the image, against one process's from rank 0's seed
    stats: compilefast.Stats
    splits: dict[str, str]
    exchanges: dict[str, int]


def tiny(name, device="cpu", dtype=torch.float32):
    pipe = build(name, device=device, dtype=dtype, tiny=True)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def image(pipe, name, seed=0, steps=2, extra=None, **arguments):
    kwargs = call_kwargs(name, pipe.device, tiny=True, seed=seed, steps=steps, dtype=pipe.dtype, **arguments)
    return torch.as_tensor(pipe(**kwargs | {"output_type": "pt"} | (extra or {}))[0]).cpu()


def distance(found, expected):
    return float(
        (found.double() - expected.double()).norm() / expected.double().std() / expected.numel() ** 0.5
    )


def outcome(pipe, error):
    traffic = current_mesh().traffic
    splits = {name: each.split for name, each in traffic.items()}
    return Outcome(
        error, compilefast.stats(pipe), splits, {n: len(each.transfers) for n, each in traffic.items()}
    )


def compared(rank, name, parallel, calls=({},)):
    """Every rank has a seed of its own."""
    pipe = tiny(name)
    expected = [image(pipe, name, **call) for call in calls] if rank == 0 else []
    compilefast.compile(pipe, parallel=parallel)
    found = [image(pipe, name, seed=rank, **call) for call in calls]
    return outcome(pipe, max(map(distance, found, expected), default=0))
