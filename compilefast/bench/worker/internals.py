"""The harness's uses of private torch APIs."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map_only

MARKER_KERNEL = "spin_kernel"


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, function, nested)


def in_fp32(nested: Any) -> Any:
    return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, nested)


def float_tensors(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def launch_marker() -> None:
    """A kernel that does nothing, under a name that no model's kernel has."""
    torch.cuda._sleep(1)


def gpu_activity(profiler: Any) -> list[tuple[int, int, str]]:
    """(start, end, name) in ns, in order. The public `events` takes many seconds over a whole image."""
    return sorted(
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type().name == "CUDA" and not event.is_user_annotation()
    )


def fp8_product(left: torch.Tensor, right: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return torch._scaled_mm(left, right, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True)


def allow_recompiles() -> None:
    """Or Dynamo leaves a causal VAE's blocks in eager: they share their code, and take a dozen forms."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)


def dynamo_compiles() -> int:
    return counters["stats"]["unique_graphs"]


def dynamo_fallbacks() -> dict[str, int]:
    """What would make a torch.compile variant slower than it should be."""
    counts = {
        "graph break": sum(counters["graph_break"].values()),
        "CUDA graph skipped": counters["inductor"]["cudagraph_skips"] if torch.cuda.is_available() else 0,
    }
    return {reason: count for reason, count in counts.items() if count}
