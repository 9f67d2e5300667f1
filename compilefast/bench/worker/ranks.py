"""A worker that is one of several ranks, or that rehearses one."""

import os
import sys
from collections import Counter
from contextlib import ExitStack

import torch

from compilefast.bench.results import Exchanges
from compilefast.bench.variants import Variant
from compilefast.parallel import mesh


def take_place(variant: Variant, device: str, until_closed: ExitStack) -> None:
    """Before the model is built, so that it is built on this rank's GPU."""
    if variant.is_rehearsal:
        until_closed.enter_context(mesh.rehearsal(0, variant.ranks))
    elif variant.ranks > 1:
        rank = int(os.environ["LOCAL_RANK"])
        if sys.platform == "linux":  # all ranks are on this machine
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if device == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
        if device == "cuda" and variant.ranks > torch.cuda.device_count():
            # NCCL allows one rank for each card of a host, so each passes for a host of its own.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def exchanges(calls: Counter[str]) -> dict[str, Exchanges]:
    """Of each component that is split, given its calls in one image."""
    ranks = None if mesh.will_start_group() else mesh.current_mesh()  # a user's variant may have none
    return {
        name: Exchanges(traffic.split, calls[name], len(traffic.transfers), traffic.bytes_out)
        for name, traffic in (ranks.traffic.items() if ranks else ())
    }
