"""Run a function on several ranks: real processes that meet on this machine's loopback interface."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from compilefast.parallel.mesh import current_mesh

DIED = "died"
# Imported once, by the process from which every rank is forked.
_PRELOADED = [
    "compilefast.api",
    "compilefast.bench.models.pipelines",
    "diffusers.pipelines.controlnet.pipeline_controlnet",
    "diffusers.pipelines.flux.pipeline_flux",
    "pytest",
]


def on_ranks(count, function, *args, device="cpu", timeout=120, deadline=240):
    """Each rank's result of `function(rank, *args)`. On a GPU, all ranks share the one card."""
    context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    if device == "cpu":
        context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        shared = count, Path(folder), timeout, function, args
        processes = [context.Process(target=_main, args=(rank, *shared)) for rank in range(count)]
        for process in processes:
            process.start()
        end = time.monotonic() + deadline
        for process in processes:
            process.join(max(0, end - time.monotonic()))
        hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for rank in hung:
            processes[rank].kill()
        files = [Path(folder, str(rank)) for rank in range(count)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (None, DIED) for file in files]
    failures = [f"rank {rank}: {failure}" for rank, (failure, _) in enumerate(outcomes) if failure]
    assert not failures, "\n".join(failures)
    assert not hung, f"ranks {hung} hung"
    assert all(p.exitcode == 0 or result is DIED for p, (_, result) in zip(processes, outcomes, strict=True))
    return [result for _, result in outcomes]


def _main(rank, count, folder, timeout, function, args):
    # NCCL allows one rank a card and host, so each rank is a host of its own.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=f"rank{rank}"
    )
    torch.set_num_threads(1)
    store, limit = dist.FileStore(str(folder / "store"), count), datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=limit)
    mesh = current_mesh()
    try:
        outcome = None, function(rank, *args)
    except BaseException:
        outcome = traceback.format_exc(), None
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))
    dist.destroy_process_group()  # as users do, with the CUDA graphs still alive
    mesh.close()  # these processes run no exit handlers
