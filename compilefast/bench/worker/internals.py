"""The harness's uses of private torch APIs."""

from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_map_only


def clone_tensors(outputs: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, outputs)


def dynamo_compiles() -> int:
    return counters["stats"]["unique_graphs"]


def dynamo_fallbacks() -> dict[str, int]:
    """What would make a torch.compile variant slower than it should be."""
    counts = {
        "graph break": sum(counters["graph_break"].values()),
        "CUDA graph skipped": counters["inductor"]["cudagraph_skips"] if torch.cuda.is_available() else 0,
    }
    return {reason: count for reason, count in counts.items() if count}
